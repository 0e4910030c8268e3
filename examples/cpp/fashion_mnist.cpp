// Trains a small CNN on Fashion-MNIST. The weights are the same on any number of workers.
//
//   ripstop run -n 2 ./fashion_mnist [FOLDER]
#include <ripstop/libtorch.h>
#include <torch/torch.h>
#include <zlib.h>

#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>

namespace {

namespace nn = torch::nn;
using ripstop::libtorch::Batch;

/// The bytes of an IDX file, after its header.
torch::Tensor read_idx(const std::string& path, std::size_t header_bytes) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), &gzclose);
  std::string bytes;
  std::string chunk(1 << 20, '\0');
  for (int count = 0; file && (count = gzread(file.get(), chunk.data(), chunk.size())) > 0;) {
    bytes.append(chunk, 0, count);
  }
  if (bytes.size() <= header_bytes) throw std::runtime_error("cannot read " + path);
  bytes.erase(0, header_bytes);
  return torch::from_blob(bytes.data(), std::ssize(bytes), torch::kUInt8).clone();
}

class FashionMnist : public torch::data::Dataset<FashionMnist> {
 public:
  explicit FashionMnist(const std::string& prefix)
      : images_(read_idx(prefix + "-images-idx3-ubyte.gz", 16).view({-1, 1, 28, 28})),
        labels_(read_idx(prefix + "-labels-idx1-ubyte.gz", 8).to(torch::kInt64)) {}

  Batch get(std::size_t index) override {
    const auto row = static_cast<std::int64_t>(index);
    return {((images_[row] / 255) - 0.286) / 0.353, labels_[row]};
  }

  [[nodiscard]] std::optional<std::size_t> size() const override { return labels_.size(0); }

 private:
  torch::Tensor images_;
  torch::Tensor labels_;
};

void train(ripstop::Worker& worker, const std::string& folder) {
  FashionMnist train_set(folder + "/train");
  FashionMnist test_set(folder + "/t10k");
  nn::Sequential model(nn::Conv2d(1, 16, 5), nn::BatchNorm2d(16), nn::ReLU(), nn::MaxPool2d(2),
                       nn::Flatten(), nn::Dropout(0.25), nn::Linear(16 * 12 * 12, 10));
  torch::optim::AdamW optimizer(model->parameters(), 2e-3);

  // The global batch is 8 engines of 24 images, however many workers share them.
  ripstop::libtorch::Trainer trainer(worker, *model, optimizer, {.engines = 8});
  trainer.fit(train_set, {.batch_size = 24, .epochs = 1}, [&](const Batch& batch) {
    return nn::functional::cross_entropy(model->forward(batch.data), batch.target);
  });
  const auto means = trainer.evaluate(test_set, 500, [&](const Batch& batch) {
    const torch::Tensor hits = model->forward(batch.data).argmax(1) == batch.target;
    return ripstop::libtorch::Trainer::Means{
        {"accuracy", hits.to(torch::kFloat64).mean().item<double>()}};
  });
  if (worker.is_leader()) std::cout << "test accuracy " << 100 * means.at("accuracy") << "%\n";
}

}  // namespace

int main(int count, char** arguments) {
  return ripstop::libtorch::run([&](ripstop::Worker& worker) {
    train(worker, count > 1 ? arguments[1] : "/usr/share/datasets/fashion-mnist");
  });
}
