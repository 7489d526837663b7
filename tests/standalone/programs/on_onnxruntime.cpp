// on_onnxruntime MODEL: the encoder, through onnxruntime's own header.
#include <onnxruntime_cxx_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#define EXPECT(condition)                                                                                              \
    if (!(condition)) std::exit(std::printf("line %d: %s\n", __LINE__, #condition) != 0)

template <typename Action> static bool fails(OrtErrorCode code, const char *text, Action action) {
    try {
        action();
    } catch (const Ort::Exception &error) {
        if (error.GetOrtErrorCode() == code && std::strstr(error.what(), text)) return true;
        std::puts(error.what());
    }
    return false;
}

using Shape = std::vector<int64_t>;

static const char *input_names[] = {"input_ids", "attention_mask", "token_type_ids"};
static const char *output_names[] = {"states", "kept"};

static bool is_same(const Ort::Value &a, const Ort::Value &b) {
    return a.GetTensorTypeAndShapeInfo().GetShape() == b.GetTensorTypeAndShapeInfo().GetShape() &&
           !std::memcmp(a.GetTensorRawData(), b.GetTensorRawData(), a.GetTensorSizeInBytes());
}

static void describes_itself(const Ort::Session &session) {
    Ort::AllocatorWithDefaultOptions allocator;
    EXPECT(session.GetInputNames() == std::vector<std::string>(input_names, input_names + 3));
    Ort::TypeInfo type = session.GetOutputTypeInfo(0);
    auto declared = type.GetTensorTypeAndShapeInfo();
    EXPECT(declared.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT && declared.GetShape() == Shape({-1, -1, 48}));
    EXPECT(!std::strcmp(declared.GetSymbolicDimensions()[1], "length"));
    Ort::ModelMetadata about = session.GetModelMetadata();
    EXPECT(!std::strcmp(about.GetGraphNameAllocated(allocator).get(), "encoder"));
    EXPECT(!std::strcmp(about.GetCustomMetadataMapKeysAllocated(allocator)[0].get(), "licence"));
    EXPECT(!std::strcmp(about.LookupCustomMetadataMapAllocated("licence", allocator).get(), "MIT ✓"));
}

static void binds(Ort::Session &session, const std::vector<Ort::Value> &inputs, const std::vector<Ort::Value> &expected) {
    Ort::AllocatorWithDefaultOptions allocator;
    Ort::IoBinding binding(session);
    Shape shape = {1, 4, 48};
    Ort::Value target = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
    binding.BindInput(input_names[0], Ort::Value::CreateTensor<float>(allocator, shape.data(), 1));
    for (int n = 0; n < 3; n++) binding.BindInput(input_names[n], inputs[n]);
    binding.BindOutput("states", target);
    binding.BindOutput("kept", Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault));
    EXPECT(fails(ORT_FAIL, "has not run", [&] { binding.GetOutputValues(); }));
    session.Run(Ort::RunOptions{}, binding);
    std::vector<Ort::Value> results = binding.GetOutputValues();
    session.Run(Ort::RunOptions{}, binding);
    EXPECT(binding.GetOutputNames() == std::vector<std::string>(output_names, output_names + 2));
    binding.ClearBoundOutputs();
    binding.ClearBoundInputs();
    EXPECT(is_same(target, expected[0]) && results[0].GetTensorRawData() == target.GetTensorRawData());
    EXPECT(is_same(results[1], expected[1]));
    EXPECT(fails(ORT_INVALID_ARGUMENT, "the feed lacks", [&] { session.Run(Ort::RunOptions{}, binding); }));
}

int main(int, char **arguments) {
    Ort::Env env(ORT_LOGGING_LEVEL_WARNING, "test");
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(2).SetGraphOptimizationLevel(ORT_ENABLE_ALL);
    Ort::Session session(env, arguments[1], options);
    describes_itself(session);

    int64_t data[3][4] = {{101, 7592, 2088, 102}, {1, 1, 1, 1}, {0, 0, 0, 0}};
    Shape shape = {1, 4};
    auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    std::vector<Ort::Value> inputs;
    for (auto &row : data) inputs.push_back(Ort::Value::CreateTensor(memory, row, 4, shape.data(), shape.size()));
    Ort::RunOptions run_options;
    auto run = [&] { return session.Run(run_options, input_names, inputs.data(), 3, output_names, 2); };
    std::vector<Ort::Value> results = run();
    Shape found = results[0].GetTensorTypeAndShapeInfo().GetShape();
    EXPECT(results[1].At<int64_t>({1, 3}) == 3);

    Ort::AllocatorWithDefaultOptions allocator;
    Ort::Value target = Ort::Value::CreateTensor<float>(allocator, found.data(), found.size());
    auto run_into = [&] { session.Run(run_options, input_names, inputs.data(), 3, output_names, &target, 1); };
    run_into();
    EXPECT(is_same(target, results[0]));
    target = Ort::Value::CreateTensor<double>(allocator, found.data(), found.size());
    EXPECT(fails(ORT_INVALID_ARGUMENT, "but the value given for it is double[1, 4, 48]", run_into));
    binds(session, inputs, results);

    run_options.SetTerminate();
    EXPECT(fails(ORT_FAIL, "was stopped", run));
    run_options.UnsetTerminate();
    data[0][2] = 9000;
    EXPECT(fails(ORT_INVALID_ARGUMENT, "holds the index 9000 at [0, 2]", run));
    EXPECT(fails(ORT_NOT_IMPLEMENTED, "EnableProfiling is not implemented", [&] { options.EnableProfiling("p"); }));
    EXPECT(fails(ORT_INVALID_ARGUMENT, "the one asked for is another", [&] { Ort::Session(env, arguments[0], options); }));
    Ort::MemoryInfo on_gpu("Cuda", OrtDeviceAllocator, 0, OrtMemTypeDefault);
    EXPECT(fails(ORT_INVALID_ARGUMENT, "not 'Cuda'", [&] { Ort::Value::CreateTensor(on_gpu, *data, 4, shape.data(), 2); }));
    EXPECT(fails(ORT_NO_SUCHFILE, "absent.onnx", [&] { Ort::Session(env, "absent.onnx", options); }));

    const float *x = results[0].GetTensorData<float>();
    std::printf("%d %d %d\n%.7g %.7g %.7g %.7g\n", (int)found[0], (int)found[1], (int)found[2], x[0], x[1], x[2], x[3]);
}
