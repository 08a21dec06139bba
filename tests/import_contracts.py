"""Two contracts for import-linter, which pyproject.toml applies to the whole package."""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, output


class _OwnImports(Contract):
    def check(self, graph, verbose):
        own = {module for module in graph.modules if module.split(".")[0] == "sb3buf"}
        faults = sorted(self.faults({it: graph.find_modules_directly_imported_by(it) & own for it in own}))
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check):
        for fault in check.metadata["faults"]:
            output.print_error(fault)


class PrivateModules(_OwnImports):
    """`a.b._c` is for the modules within `a.b` alone."""

    def faults(self, imports):
        for importer, modules in imports.items():
            for module in modules:
                owner, private, _ = module.rpartition("._")
                if private and not f"{importer}.".startswith(f"{owner}."):
                    yield f"{importer} imports {module}"


class NoCycles(_OwnImports):
    def faults(self, imports):
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            yield " <- ".join(error.args[1])
