"""A host written from docs/porting.md alone. Each test subclasses it to introduce one porting error."""

import cv2
import numpy as np


class Port:
    def __init__(self, graphs):
        self.graphs = graphs
        self.contract = graphs.contract

    def should_halve(self, image, target, halving_count):
        return (np.array(image.shape) >= 2 * target).any()

    def round_halved(self, image):
        return image

    def downsample(self, source):
        is_portrait = source.shape[0] > source.shape[1]
        target = np.array(self.contract.frame_size[:: 1 if is_portrait else -1])
        image = source.astype(np.float32)
        halving_count = 0
        while self.should_halve(image, target, halving_count):
            size = np.where(image.shape >= 2 * target, np.array(image.shape) // 2, image.shape)
            image = self.round_halved(cv2.resize(image, size[::-1].tolist()))
            halving_count += 1
        image = cv2.resize(image, target[::-1].tolist())
        return (self.transpose_image(image) if is_portrait else image).round()

    def transpose_image(self, image):
        return image.T

    def transpose_mesh(self, mesh):
        return mesh.swapaxes(0, 1)[..., ::-1]

    def get_interval(self, timestamp_s, previous_s, last_interval_s):
        return min(timestamp_s - previous_s, 1) if timestamp_s > previous_s else last_interval_s

    def get_settings(self, step, first_step, aspect):
        return {"crop": step.crop, "aspect": aspect, "smoothness": step.smoothness - 0.5}

    def get_buffer_entry(self, motion, confidence):
        return motion, confidence

    def reset_state(self, state):
        return {name: np.zeros_like(values) for name, values in state.items()}

    def create_call(self, name, nan_calls):
        spec = self.contract.graph_specs[name]
        state = {tensor.name: np.zeros(tensor.shape, np.float32) for tensor in spec.inputs}
        call_count = 0

        def call(inputs):
            nonlocal call_count
            inputs = {key: np.reshape(np.float32(inputs[key]), state[key].shape) for key in inputs.keys() & state}
            outputs = getattr(self.graphs, name)(state | inputs)
            for key in outputs:
                if nan_calls.get(key) == call_count:
                    outputs[key].flat[0] = np.nan
            call_count += 1
            if not all(np.isfinite(values).all() for values in outputs.values()):
                state.update(self.reset_state(state))
                return {key: np.zeros_like(values) for key, values in outputs.items()}
            state.update({target: outputs[source] for source, target in spec.state.items()})
            return outputs

        return call

    def compute_mesh(self, warp, crop):
        rows = self.contract.mesh_rows
        columns = self.contract.mesh_columns
        grid = np.stack(np.meshgrid(np.linspace(0, 1, columns), np.linspace(0, 1, rows)), -1)
        identity = 0.5 + crop * (grid - 0.5)
        offset = warp.reshape(2, rows, columns).transpose(1, 2, 0) / 100
        margin_ratio = (abs(offset) / (np.where(offset > 0, 1 - identity, identity) + 0.0002)).max()
        bend = max((abs(np.diff(offset, axis=axis)) * (columns - 1, rows - 1)).max() for axis in (0, 1))
        return np.clip(identity + offset / max(1, margin_ratio, bend / crop / 0.45), 0, 1)

    def run_scenario(self, scenario, frames):
        """Return the mesh of each step."""
        contract = self.contract
        estimate, smooth = (self.create_call(name, scenario.nan_calls) for name in ("estimator", "smoother"))
        padding = (np.zeros((2, contract.mesh_rows * contract.mesh_columns)), 0, 0)
        entries = [padding] * contract.window
        steps = scenario.steps
        interval_s = 1 / 30
        meshes = []
        for index, step in enumerate([*steps, *[steps[-1]] * contract.lookahead]):
            entry = padding
            if index < len(steps):
                outputs = estimate({"frame": frames[step.frame]})
                entry = (*padding[:2], interval_s)
            if 0 < index < len(steps):
                interval_s = self.get_interval(step.timestamp_s, steps[index - 1].timestamp_s, interval_s)
                entry = (*self.get_buffer_entry(outputs["motion"][0, 0], outputs["confidence"].item()), interval_s)
            entries = [*entries[1:], entry]
            if index >= contract.lookahead:
                buffers = dict(zip(("motions", "confidences", "intervals"), zip(*entries, strict=True), strict=True))
                settings = self.get_settings(step, steps[0], scenario.aspect)
                meshes.append(self.compute_mesh(smooth(buffers | settings)["warp"], settings["crop"]))
        return np.array([self.transpose_mesh(mesh) for mesh in meshes] if scenario.is_portrait else meshes)
