// Trains a small model once with each optimizer, and exports each result.
//
//   cases [FAULT]
//
// In step 5 of each call, the first worker to get there dies with "kill", or throws with "throw".
// With "term" it gets SIGTERM, once. "wider" and "lbfgs" change the model and the optimizer.
// "manual" runs the program of docs/cpp.md instead.
#include <fcntl.h>
#include <ripstop/libtorch.h>
#include <torch/torch.h>
#include <unistd.h>

#include <csignal>
#include <stdexcept>

namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using ripstop::libtorch::Batch;
using ripstop::libtorch::Trainer;

struct Points {
  [[nodiscard]] static std::optional<std::size_t> size() { return 62; }

  [[nodiscard]] Batch get_batch(const std::vector<std::size_t>& samples) const {
    const auto rows = torch::tensor(std::vector<std::int64_t>(samples.begin(), samples.end()));
    const torch::Tensor inputs = (rows.unsqueeze(1) * torch::arange(1, 4)).remainder(7) / 4;
    return {inputs + (noise * torch::randn_like(inputs)), rows.remainder(2)};
  }

  double noise;
};

std::unique_ptr<optim::Optimizer> optimizer_named(const std::string& name,
                                                  const std::vector<torch::Tensor>& all) {
  if (name == "adam") return std::make_unique<optim::Adam>(all, optim::AdamOptions().amsgrad(true));
  if (name == "adamw") return std::make_unique<optim::AdamW>(all);
  if (name == "adagrad") return std::make_unique<optim::Adagrad>(all);
  if (name == "lbfgs") return std::make_unique<optim::LBFGS>(all);
  if (name != "rmsprop")
    return std::make_unique<optim::SGD>(all, optim::SGDOptions(0.1).momentum(0.5));
  return std::make_unique<optim::RMSprop>(all,
                                          optim::RMSpropOptions().momentum(0.5).centered(true));
}

void strike(const std::string& fault, const std::string& mark) {
  if (fault == "throw") throw std::runtime_error("a bad sample");
  if ((fault == "kill" || fault == "term") && ::open(mark.c_str(), O_CREAT | O_EXCL, 0600) >= 0) {
    ::kill(::getpid(), fault == "kill" ? SIGKILL : SIGTERM);
  }
}

void save(ripstop::Worker& worker, const std::string& name, ripstop::libtorch::detail::Named all) {
  if (worker.is_leader()) worker.export_tensors(name, {ripstop::libtorch::detail::views_of(all)});
}

/// Without randomness and buffers, so that plain PyTorch can follow it.
void train_plainly(ripstop::Worker& worker) {
  nn::Linear model(3, 2);
  for (const torch::Tensor& parameter : model->parameters()) parameter.detach().zero_();
  optim::SGD optimizer(model->parameters(), 0.1);
  Points points{0};
  Trainer(worker, *model, optimizer, {.engines = 3})
      .fit(points, {.batch_size = 4, .shuffle = false}, [&](const Batch& batch) {
        const torch::Tensor targets = batch.target.masked_fill(batch.data.select(1, 0) > 0.6, -100);
        return ripstop::libtorch::Loss(nn::functional::cross_entropy(model(batch.data), targets),
                                       (targets >= 0).sum().item<double>());
      });
  save(worker, "plain", ripstop::libtorch::detail::weights_of(*model));
}

void train(ripstop::Worker& worker, const std::string& name, const std::string& fault) {
  const int width = fault == "wider" ? 9 : 8;
  nn::Sequential model(nn::Linear(3, width), nn::BatchNorm1d(width), nn::Dropout(0.2),
                       nn::Linear(width, 2));
  const auto optimizer = optimizer_named(fault == "lbfgs" ? fault : name, model->parameters());
  const torch::Tensor tally = torch::zeros(2, torch::kFloat64);  // Steps, and a sum of losses.
  Points points{0.1};
  Trainer trainer(worker, *model, *optimizer,
                  {.engines = 3, .checkpoint_every = 4, .state = {{"tally", tally}}});
  const auto loss = [&](const Batch& batch) {
    return nn::functional::cross_entropy(model->forward(batch.data), batch.target);
  };
  const auto update = [&](const ripstop::Step& step, double mean) {
    nn::utils::clip_grad_norm_(model->parameters(), 0.5);
    optimizer->step();
    optim::OptimizerOptions& options = optimizer->param_groups()[0].options();
    options.set_lr(options.get_lr() * 0.9);
    if (step.index == 2) {
      model[0]->parameters()[1].set_requires_grad(false);
      model[2]->eval();
    }
    if (step.ends_epoch) {
      tally[1] += trainer.evaluate(points, 9, [&](const Batch& batch) {
        return Trainer::Means{{"loss", loss(batch).item<double>()}};
      })["loss"];
    }
    tally[0] += 1;
    tally[1] += mean + torch::rand({});
  };
  const auto faulty_loss = [&](const Batch& batch) {
    if (tally[0].item<double>() == 5) strike(fault, fault == "term" ? fault : name);
    return loss(batch);
  };
  trainer.fit(points, {.batch_size = 4, .epochs = 2}, faulty_loss, update);
  auto all = ripstop::libtorch::detail::weights_of(*model);
  all["tally"] = tally;
  save(worker, name, all);
}

struct MyDataset : torch::data::Dataset<MyDataset> {
  Batch get(std::size_t index) override {
    return {torch::rand(784), torch::tensor(static_cast<std::int64_t>(index % 10))};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return 300; }
};

}  // namespace

#include "manual.inc"

int main(int count, char** arguments) {
  const std::string fault = count > 1 ? arguments[1] : "";
  if (fault == "manual") return manuals_main();
  return ripstop::libtorch::run([&](ripstop::Worker& worker) {
    train_plainly(worker);
    for (const char* name : {"sgd", "adam", "adamw", "adagrad", "rmsprop"}) {
      train(worker, name, fault);
    }
  });
}
