"""fs-migrate. The command line is the public interface; these modules are not."""
