"""Bringing what a project installs into line with what its code imports after the rewrite."""
