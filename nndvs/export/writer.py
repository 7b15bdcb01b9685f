"""Writing a bundle's files: graphs, reference weights, test vectors, the quantization plan and the manifest."""

from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from nndvs.bundle.any_bundle import AnyBundle
from nndvs.bundle.manifest import CONTRACT_METADATA_KEY, EmbeddedContract
from nndvs.bundle.reader import MANIFEST_NAME, REFERENCE_DIRECTORY, hash_file
from nndvs.export.base import Converter
from nndvs.export.destination import PLAN_NAME
from nndvs.export.job import Candidate, ExportJob
from nndvs.export.logs import suppress_logs
from nndvs.progress import show_activity


@dataclass(frozen=True)
class BundleWriter[BundleType: AnyBundle]:
    job: ExportJob[BundleType, Any]
    converter: Converter
    verbose: bool

    def write(self, directory: Path, candidate: Candidate, *, test_vectors: bool = True) -> BundleType:
        """Create `directory`, write the job's networks to it with the settings `candidate`, and open the bundle."""
        job = self.job
        directory.mkdir()
        graph_files = {name: f"{name}{job.options.format.suffix}" for name in job.networks}
        precision = candidate.config.precision.name
        minimum_runtime = self.converter.get_minimum_runtime(candidate.config)
        for name, network in job.networks.items():
            contract = EmbeddedContract(job.format_version, name, precision, minimum_runtime, job.contract)
            metadata = {CONTRACT_METADATA_KEY: contract.to_json().decode().rstrip()}
            config = replace(candidate.get_config(name), metadata=metadata)
            with show_activity(f"Converting the {name} to {precision}"), suppress_logs(verbose=self.verbose):
                self.converter.write_graph(network, directory / graph_files[name], config)
        (directory / REFERENCE_DIRECTORY).mkdir()
        for name, content in job.reference_weights.items():
            (directory / REFERENCE_DIRECTORY / f"{name}.safetensors").write_bytes(content)
        if test_vectors:
            with show_activity("Writing test vectors"):
                job.write_test_vectors(directory, candidate.config)
        if candidate.plan:
            (directory / PLAN_NAME).write_bytes(candidate.plan.to_json(indent=1))
        paths = (path for path in sorted(directory.rglob("*")) if path.is_file())
        manifest = job.create_manifest(
            format_version=job.format_version,
            format=job.options.format.name,
            precision=precision,
            minimum_runtime=minimum_runtime,
            graph_files=graph_files,
            sha256={path.relative_to(directory).as_posix(): hash_file(path) for path in paths},
            tools={tool: version(tool) for tool in ("nndvs", "torch", *self.converter.TOOLS)},
        )
        (directory / MANIFEST_NAME).write_bytes(manifest.to_json(indent=1))
        return cast(BundleType, job.bundle_type.open(directory))
