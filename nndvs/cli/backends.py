"""`nndvs backends`."""

import json
from dataclasses import asdict

from nndvs.backends.registry import BACKENDS
from nndvs.cli.options import Json


def list_backends(as_json: Json = False) -> None:
    """List the engines that can run a bundle here, and the commands that install the others."""
    from rich.console import Console
    from rich.table import Table

    missing = {backend.name: backend.find_missing() for backend in BACKENDS}
    if as_json:
        records = [
            {
                "name": backend.name,
                "engine": backend.label,
                "format": backend.format,
                "arithmetic": backend.arithmetic,
                "available": not missing[backend.name],
                "emulated": backend.is_emulated(),
                "missing": [asdict(requirement) for requirement in missing[backend.name]],
            }
            for backend in BACKENDS
        ]
        print(json.dumps({"backends": records}, indent=2))
        return
    table = Table("Backend", "Engine", "Format", "Arithmetic", "Status", box=None, pad_edge=False)
    for backend in BACKENDS:
        status = "unavailable" if missing[backend.name] else "emulated" if backend.is_emulated() else "available"
        table.add_row(backend.name, backend.label, backend.format, backend.arithmetic, status)
    Console().print(table)
    print("\nAn emulated backend shows errors and op placement, but not speed. Arithmetic 'file' is the file's own.")
    for name, requirements in missing.items():
        for requirement in requirements:
            print(f"\n{name} needs {requirement.description}.")
            if requirement.command:
                print(f"  {requirement.command}")
