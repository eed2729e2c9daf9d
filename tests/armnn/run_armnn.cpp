// Runs an .armnn file in Arm NN itself, whose Python package lacks the deserializer:
//   run_armnn MODEL INPUT_NAME INPUT_FILE OUTPUT_NAME OUTPUT_FILE    (the files hold raw bytes)
#include <armnn/ArmNN.hpp>
#include <armnnDeserializer/IDeserializer.hpp>
#include <fstream>
#include <iterator>

static std::vector<uint8_t> Contents(const char* path)
{
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

int main(int, char** argv)
{
    auto parser = armnnDeserializer::IDeserializer::Create();
    auto network = parser->CreateNetworkFromBinary(Contents(argv[1]));
    auto runtime = armnn::IRuntime::Create(armnn::IRuntime::CreationOptions());
    armnn::NetworkId id;
    auto optimized = armnn::Optimize(*network, {armnn::Compute::CpuRef}, runtime->GetDeviceSpec());
    if (runtime->LoadNetwork(id, std::move(optimized)) != armnn::Status::Success) return 1;
    auto in = parser->GetNetworkInputBindingInfo(0, argv[2]), out = parser->GetNetworkOutputBindingInfo(0, argv[4]);
    auto input = Contents(argv[3]);
    std::vector<char> output(out.m_TensorInfo.GetNumBytes());
    runtime->EnqueueWorkload(id, {{in.m_BindingId, armnn::ConstTensor(in.m_TensorInfo, input.data())}},
                             {{out.m_BindingId, armnn::Tensor(out.m_TensorInfo, output.data())}});
    std::ofstream(argv[5], std::ios::binary).write(output.data(), output.size());
}
