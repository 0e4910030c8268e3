#include "checkpoint/safetensors.h"

#include <cstdint>

#include <gmock/gmock.h>

#include "base/fd.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

std::string file_of(const Snapshot& snapshot) {
  const SafetensorsWriter writer(snapshot);
  std::string bytes(writer.size_bytes(), '?');
  writer.write(std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string file_of(const std::string& header, const std::string& data) {
  const std::uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

Snapshot mixed_snapshot() {
  return {.tensors = {{"odd", DType::kUInt8, {3}, "abc"},
                      {"scalar", DType::kFloat64, {}, "01234567"},
                      {"empty", DType::kFloat32, {0, 4}, nullptr},
                      {"quoted \"é\"", DType::kBFloat16, {1, 3}, "uvwxyz"}},
          .fields = {{"tree", "{\"a\": 1}\n"}, {"blank", ""}}};
}

TEST(Safetensors, WritesTheDocumentedBytes) {
  EXPECT_EQ(file_of({.tensors = {{"w", DType::kFloat16, {2}, "abcd"}}, .fields = {{"k", "v"}}}),
            file_of(R"({"__metadata__": {"k": "v"}, )"
                    R"("w": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}})" +
                        std::string(31, ' '),
                    "abcd"));
}

TEST(Safetensors, PutsTensorsOfWholeCacheLinesOnCacheLines) {
  const std::string line(64, 'x');
  const std::string file = file_of({.tensors = {{"odd", DType::kFloat64, {1}, line.data()},
                                                {"whole", DType::kUInt8, {64}, line.data()}}});
  const Tensor whole = read_safetensors(bytes_of(file)).tensors.at(1);
  EXPECT_EQ((static_cast<const char*>(whole.data) - file.data()) % 64, 0);
}

TEST(Safetensors, ReadsBackEveryTensorAlignedAndInOrder) {
  const Snapshot written = mixed_snapshot();
  const std::string file = file_of(written);
  const Snapshot read = read_safetensors(bytes_of(file));
  EXPECT_EQ(read.fields, written.fields);
  ASSERT_EQ(read.tensors.size(), written.tensors.size());
  for (std::size_t i = 0; i < read.tensors.size(); ++i) {
    const Tensor& tensor = read.tensors[i];
    EXPECT_EQ(tensor.name, written.tensors[i].name);
    EXPECT_EQ(tensor.dtype, written.tensors[i].dtype);
    EXPECT_EQ(tensor.shape, written.tensors[i].shape);
    EXPECT_EQ(text_of(tensor.bytes()), text_of(written.tensors[i].bytes()));
    EXPECT_EQ((static_cast<const char*>(tensor.data) - file.data()) % size_of(tensor.dtype), 0U);
  }
}

TEST(Safetensors, RejectsAFileCutAnywhere) {
  const std::string file = file_of(mixed_snapshot());
  for (std::size_t size = 0; size < file.size(); ++size) {
    EXPECT_THROW(read_safetensors(bytes_of(file).first(size)), FormatError) << size;
  }
}

TEST(Safetensors, RejectsAHeaderThatDoesNotFitTheData) {
  for (const std::string entry : {
           R"("dtype": "F32", "shape": [2], "data_offsets": [0, 4])",
           R"("dtype": "F32", "shape": [1], "data_offsets": [4, 0])",
           R"("dtype": "F32", "shape": [1], "data_offsets": [4, 8])",
           R"("dtype": "F32", "shape": [1], "data_offsets": [0])",
           R"("dtype": "F32", "shape": [-1], "data_offsets": [0, 4])",
           R"("dtype": "F32", "shape": [4611686018427387905], "data_offsets": [0, 4])",
           R"("dtype": "F31", "shape": [1], "data_offsets": [0, 4])",
           R"("shape": [1], "data_offsets": [0, 4])",
       }) {
    const std::string file = file_of(R"({"w": {)" + entry + "}}", "abcd");
    EXPECT_THROW(read_safetensors(bytes_of(file)), FormatError) << entry;
  }
}

TEST(Safetensors, RefusesANameUsedTwice) {
  Snapshot snapshot = mixed_snapshot();
  snapshot.tensors[1].name = "odd";
  EXPECT_THAT([&] { file_of(snapshot); },
              testing::ThrowsMessage<UsageError>(testing::HasSubstr("named odd")));
}

}  // namespace
}  // namespace ripstop
