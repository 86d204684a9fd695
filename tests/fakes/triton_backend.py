"""A fake of Triton's ONNX Runtime backend, which runs in Triton's Python backend.

Like the real backend, it rejects a configuration whose tensors differ from those of the ONNX file.
"""

import json
from pathlib import Path

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        model_path = Path(arguments["model_repository"], arguments["model_version"], "model.onnx")
        self._session = onnxruntime.InferenceSession(model_path)
        for direction, tensors in (("input", self._session.get_inputs()), ("output", self._session.get_outputs())):
            configured_tensors = [(entry["name"], entry["data_type"], entry["dims"]) for entry in config[direction]]
            assert configured_tensors == [(tensor.name, "TYPE_FP32", tensor.shape[1:]) for tensor in tensors]
            assert all(tensor.type == "tensor(float)" and not isinstance(tensor.shape[0], int) for tensor in tensors)

    def execute(self, requests):
        return [self._run_inference(request) for request in requests]

    def _run_inference(self, request):
        output_names = list(request.requested_output_names())
        outputs = self._session.run(output_names, {tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        return triton.InferenceResponse(list(map(triton.Tensor, output_names, outputs)))
