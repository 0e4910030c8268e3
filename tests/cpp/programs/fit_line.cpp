// Fits y = 3x + 1 through the public headers, with no Python in the process.
//
//   fit_line DIRECTORY SIGNAL [forks]
//
// Worker 1 sends itself SIGNAL, unless that is 0, in the middle of step 5. DIRECTORY is the run
// folder if no agent has started the program. With `forks`, it begins as the fork server.
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <string>

#include "agent/fork_server.h"
#include "ripstop/errors.h"
#include "ripstop/job.h"

namespace ripstop {
namespace {

constexpr std::uint64_t kSamples = 101;

struct Line : State {
  Snapshot capture() override { return {{{"line", DType::kFloat32, {2}, weights.data()}}, {}}; }
  void restore(const Snapshot& snapshot) override {
    std::memcpy(weights.data(), snapshot.tensors.at(0).data, sizeof weights);
  }

  std::array<float, 2> weights{};
};

void compute(Job& job, const Line& line, const MicroBatch& batch) {
  const auto count = static_cast<float>(batch.samples.size());
  std::array<float, 2> gradient{};
  float loss = 0;
  for (const std::uint64_t sample : batch.samples) {
    const float x = (2 * static_cast<float>(sample) / kSamples) - 1;
    const float error = (line.weights[0] * x) + line.weights[1] - ((3 * x) + 1);
    gradient[0] += error * x / count;
    gradient[1] += error / count;
    loss += error * error / 2 / count;
  }
  job.submit({count, {{GradientForm::kDense, gradient.data()}}, {{"loss", loss, count}}});
}

void train(Worker& worker, int signal) {
  Line line;
  JobOptions options;
  options.engines = 7;
  Job job(worker, line, options);
  const std::array parameters{Parameter{DType::kFloat32, 1, 2}};
  job.begin_steps({.data = {kSamples, 2}, .epochs = 6});
  while (const std::optional<Step> step = job.next_step()) {
    job.begin_gradient(parameters);
    while (const std::optional<MicroBatch> batch = job.next_batch()) {
      if (signal != 0 && step->index == 5) ::kill(::getpid(), signal);
      compute(job, line, *batch);
    }
    std::array<float, 2> gradient{};
    job.read_gradient(0, gradient.data());
    for (std::size_t i = 0; i < 2; ++i) line.weights[i] -= 0.8F * gradient[i];
  }
  if (worker.is_leader()) {
    std::cout << "trained" << std::flush;
    worker.export_tensors("final", line.capture());
  }
  worker.finish();
}

void run(const std::vector<std::string>& arguments) {
  const char* variable = std::getenv("RIPSTOP_WORKER");
  std::optional<WorkerId> id = variable != nullptr ? std::stoi(variable) : 0;
  if (arguments.size() > 3) id = serve_forks(::fork);
  if (!id) return;
  std::unique_ptr<Worker> worker = Worker::from_agent();
  if (!worker) worker = Worker::standalone(arguments.at(1));
  train(*worker, id == 1U ? std::stoi(arguments.at(2)) : 0);
}

}  // namespace
}  // namespace ripstop

int main(int count, char** arguments) try {
  ripstop::run({arguments, arguments + count});
} catch (const ripstop::Dismissed&) {
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
