"""Which folders get a module of helpers: as few as all the files that need one can reach."""

import collections
import dataclasses
from pathlib import Path

from codemods.analysis.routes import Route, Routes
from codemods.engine.project import Project
from codemods.engine.syntax import Module

Clients = list[Module]  # Files that must share one module, since its helpers keep state.


@dataclasses.dataclass(eq=False)
class Home:
    folder: Path
    routes: dict[Module, Route] = dataclasses.field(default_factory=dict)


def folders_for(project: Project, clients: Clients) -> list[Path]:
    """Those that every client can import from, under one name: a module with two names is loaded twice."""
    everyone = [Routes(project, module) for module in clients]
    above = {folder for module in clients for folder in module.path.parents if folder.is_relative_to(project.root)}
    folders = []
    for folder in sorted(above):
        routes = [route for each in everyone if (route := each.to(folder))]
        packages = {route.package for route in routes if not route.may_be_script}
        absolute = {package for package in packages if not package.startswith(".")}
        if len(routes) == len(clients) and len(packages if "" in packages else absolute) <= 1:
            folders.append(folder)
    return folders


def choose_homes(project: Project, everyone: list[Clients]) -> list[Home]:
    waiting = [(clients, folders_for(project, clients)) for clients in everyone]
    homes = []
    while waiting:
        votes = collections.Counter(folder for _, folders in waiting for folder in folders)
        home = Home(max(votes, key=lambda folder: (votes[folder], len(folder.parts))))
        for clients, folders in waiting:
            if home.folder not in folders:
                continue
            for module in clients:
                route = Routes(project, module).to(home.folder)
                assert route is not None
                home.routes[module] = route
        homes.append(home)
        waiting = [(clients, folders) for clients, folders in waiting if home.folder not in folders]
    return homes
