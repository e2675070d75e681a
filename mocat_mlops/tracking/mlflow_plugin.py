"""An MLflow entry point that makes `import mlflow` also import the installed package.

`load_model` puts a version's copy of the package first on `sys.path`. If that copy were imported,
it would shadow the installed package for the rest of the process, and a copy of an older release
cannot load newer versions. MLflow has no hook for model loading, but it loads its run context
providers on import. This module must import nothing, as that would slow every import of MLflow.
"""


class InactiveContextProvider:
    """A `RunContextProvider` that never applies, and so adds no tag to any run."""

    def in_context(self) -> bool:
        return False

    def tags(self) -> dict[str, str]:
        return {}
