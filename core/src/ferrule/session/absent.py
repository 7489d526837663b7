"""The parts of onnxruntime's API that Ferrule lacks. Reading one raises an AttributeError that says what to use.

It is an AttributeError so that a client's `hasattr` takes its path for older releases of onnxruntime.
"""

from __future__ import annotations

from typing import NoReturn, TypeVar

Class = TypeVar("Class", bound=type)

# Names by advice. A member is named after its class.
_ADVICE = {
    "Feed the adapter's tensors as inputs, or merge them into the model.": "AdapterFormat LoraAdapter",
    "Load the .onnx file with InferenceSession, which caches what it compiles.": """
        ModelCompiler ModelPackage ModelPackageComponentContext ModelPackageContext ModelPackageOptions
        ModelPackageWriteMode OrtCompileApiFlags OrtEpContextData OrtEpContextDataBuffer OrtExternalInitializerInfo
        SessionOptions.clear_ep_context_data_read_func SessionOptions.set_ep_context_data_read_func
        InferenceSession.get_tuning_results InferenceSession.set_tuning_results""",
    "Leave it out: Ferrule manages its own memory. To free it after each run, turn off enable_cpu_mem_arena.": """
        OrtAllocatorType OrtArenaCfg OrtMemType create_and_register_allocator create_and_register_allocator_v2""",
    "Name a device by its provider and number, as in OrtValue.ortvalue_from_numpy(array, 'cuda', 0).": """
        OrtDevice OrtDeviceMemoryType OrtDeviceVendorId OrtMemoryInfo OrtMemoryInfoDeviceType
        InferenceSession.create_ortvalue_from_shape_and_type""",
    "Choose among get_available_providers(), and pass the names to InferenceSession as `providers`.": """
        OrtEpDevice OrtExecutionProviderDevicePolicy OrtHardwareDevice OrtHardwareDeviceType get_ep_devices
        SessionOptions.add_provider_for_devices SessionOptions.set_provider_selection_policy
        SessionOptions.set_provider_selection_policy_delegate""",
    "Install a provider's package, or use ferrule.register_provider.": """
        register_execution_provider_library unregister_execution_provider_library""",
    "Use InferenceSession.set_providers, with the new options.": "InferenceSession.set_ep_dynamic_options",
    "Use InferenceSession.explain(), which says where each node runs and what is copied.": """
        OrtEpAssignedNode OrtEpAssignedSubgraph InferenceSession.get_provider_graph_assignment_info
        InferenceSession.get_input_epdevices InferenceSession.get_input_memory_infos
        InferenceSession.get_output_memory_infos""",
    "Use dense tensors.": """
        OrtSparseFormat SparseTensor OrtValue.as_sparse_tensor OrtValue.ort_value_from_sparse_tensor""",
    "Use IOBinding, with its get_outputs and synchronize_outputs.": """
        OrtSyncStream SessionIOBinding IOBinding.get_outputs_as_ortvaluevector""",
    "Use InferenceSession.run_with_ort_values.": "InferenceSession.run_with_ortvaluevector",
    "Use add_external_initializers, with an array for each tensor.": """
        SessionOptions.add_external_initializers_from_files_in_memory""",
    "Use Ctrl-C, or load the model in a process that you can end.": "SessionOptions.set_load_cancellation_flag",
    "Add a handler to logging.getLogger('ferrule').": "set_default_logger_callback",
    "Use get_build_info(), or the command `ferrule providers`.": "cuda_version package_name print_debug_info version",
    "Use ferrule.errors, or call ferrule.replace_onnxruntime() and import it from onnxruntime.": "capi",
    "Run this tool with onnxruntime itself. Ferrule runs the models that it writes.": """
        datasets quantization tools transformers""",
}
ADVICE = {name: advice for advice, names in _ADVICE.items() for name in names.split()}


def refusal(name: str) -> AttributeError:
    return AttributeError(f"Ferrule does not have onnxruntime's '{name}'. {ADVICE[name]}")


class _Absent:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise refusal(self._name)


def with_advice(owner: Class) -> Class:
    """Give a class the members that the table lists for it."""
    for name in ADVICE:
        class_name, _, member = name.rpartition(".")
        if class_name == owner.__name__:
            setattr(owner, member, _Absent(name))
    return owner
