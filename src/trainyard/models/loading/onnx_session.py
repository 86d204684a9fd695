"""Creates ONNX Runtime sessions without importing PyTorch."""

import onnxruntime


def create_onnx_session(content: bytes, thread_count: int) -> onnxruntime.InferenceSession:
    """Create a CPU inference session for the ONNX file `content`."""
    options = onnxruntime.SessionOptions()
    # Without a thread count, ONNX Runtime pins its threads to cores that may be unavailable to a pod.
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4  # log only fatal errors, because all other errors are also raised
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
