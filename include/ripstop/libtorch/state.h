// A LibTorch model and its optimizer as the state that a job carries. Include ripstop/libtorch.h.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <string>
#include <typeinfo>
#include <utility>
#include <vector>

#include "ripstop/errors.h"
#include "ripstop/state.h"

namespace ripstop::libtorch::detail {

using Named = std::map<std::string, torch::Tensor>;

inline constexpr std::array<std::pair<DType, torch::ScalarType>, 11> kTypes{{
    {DType::kBool, torch::kBool},
    {DType::kUInt8, torch::kUInt8},
    {DType::kInt8, torch::kInt8},
    {DType::kInt16, torch::kInt16},
    {DType::kInt32, torch::kInt32},
    {DType::kInt64, torch::kInt64},
    {DType::kFloat16, torch::kFloat16},
    {DType::kBFloat16, torch::kBFloat16},
    {DType::kFloat32, torch::kFloat32},
    {DType::kFloat64, torch::kFloat64},
    {DType::kComplex64, torch::kComplexFloat},
}};

inline DType dtype_of(const std::string& name, const torch::Tensor& tensor) {
  for (const auto& [ours, theirs] : kTypes) {
    if (theirs == tensor.scalar_type() && tensor.is_cpu() && !tensor.is_sparse()) return ours;
  }
  throw UsageError(name + " is a " + tensor.toString() +
                   ". The LibTorch adapter takes dense tensors of the usual types, on the CPU.");
}

/// The core's view of `tensors`, which are made contiguous and must outlive it.
inline std::vector<Tensor> views_of(Named& tensors) {
  std::vector<Tensor> views;
  for (auto& [name, tensor] : tensors) {
    const DType dtype = dtype_of(name, tensor);
    tensor = tensor.detach().contiguous();
    views.push_back({name, dtype, tensor.sizes().vec(), tensor.data_ptr()});
  }
  return views;
}

/// Tensors over the core's memory, which must not be written.
inline Named borrow(const std::vector<Tensor>& views) {
  Named tensors;
  for (const Tensor& view : views) {
    for (const auto& [ours, theirs] : kTypes) {
      if (ours != view.dtype) continue;
      tensors[view.name] = torch::from_blob(const_cast<void*>(view.data), view.shape, theirs);
    }
  }
  return tensors;
}

/// Fills each of `targets` from its namesake, which it takes out of `given`.
inline void fill(const Named& targets, Named& given) {
  const torch::NoGradGuard no_gradients;
  for (const auto& [name, target] : targets) {
    const auto source = given.extract(name);
    if (!source || source.mapped().sizes() != target.sizes() ||
        source.mapped().scalar_type() != target.scalar_type()) {
      throw MismatchError(
          "the job's state lacks " + name +
          ", or has it in another shape or type. Use the same model, or a new folder.");
    }
    target.copy_(source.mapped());
  }
}

inline Named buffers_of(const torch::nn::Module& model) {
  Named buffers;
  for (const auto& item : model.named_buffers()) buffers[item.key()] = item.value();
  return buffers;
}

inline Named weights_of(const torch::nn::Module& model) {
  Named weights = buffers_of(model);
  for (const auto& item : model.named_parameters()) weights[item.key()] = item.value();
  return weights;
}

/// Whether the model and each of its modules is in training mode, parents first.
inline std::string modes_of(const torch::nn::Module& model) {
  std::string modes = model.is_training() ? "1" : "0";
  for (const auto& module : model.modules(false)) modes += module->is_training() ? '1' : '0';
  return modes;
}

inline void set_modes(torch::nn::Module& model, const std::string& modes) {
  std::size_t next = 0;
  model.apply([&](torch::nn::Module& module) { module.train(modes.at(next++) == '1'); });
}

using OptimizerEntry = std::unique_ptr<torch::optim::OptimizerParamState>;

template <class Own>
Own& entry_as(OptimizerEntry& entry) {
  if (!entry) entry = std::make_unique<Own>();
  return dynamic_cast<Own&>(*entry);
}

/// Calls `visit(name, member)` for each member of a parameter's state, which it makes if that is
/// null. LibTorch's own serialisation names parameters by their addresses, and pickles.
template <class Visit>
void visit_members(const torch::optim::Optimizer& optimizer, OptimizerEntry& entry, Visit visit) {
  namespace optim = torch::optim;
  const auto visit_adam = [&](auto& adam) {
    visit("step", adam.step());
    visit("exp_avg", adam.exp_avg());
    visit("exp_avg_sq", adam.exp_avg_sq());
    visit("max_exp_avg_sq", adam.max_exp_avg_sq());
  };
  if (dynamic_cast<const optim::SGD*>(&optimizer) != nullptr) {
    visit("momentum_buffer", entry_as<optim::SGDParamState>(entry).momentum_buffer());
  } else if (dynamic_cast<const optim::Adam*>(&optimizer) != nullptr) {
    visit_adam(entry_as<optim::AdamParamState>(entry));
  } else if (dynamic_cast<const optim::AdamW*>(&optimizer) != nullptr) {
    visit_adam(entry_as<optim::AdamWParamState>(entry));
  } else if (dynamic_cast<const optim::Adagrad*>(&optimizer) != nullptr) {
    auto& adagrad = entry_as<optim::AdagradParamState>(entry);
    visit("step", adagrad.step());
    visit("sum", adagrad.sum());
  } else if (dynamic_cast<const optim::RMSprop*>(&optimizer) != nullptr) {
    auto& rms = entry_as<optim::RMSpropParamState>(entry);
    visit("step", rms.step());
    visit("square_avg", rms.square_avg());
    visit("momentum_buffer", rms.momentum_buffer());
    visit("grad_avg", rms.grad_avg());
  } else {
    throw UsageError("the LibTorch adapter carries SGD, Adam, AdamW, Adagrad and RMSprop only.");
  }
}

class CarriedState final : public State {
 public:
  /// Throws UsageError for what cannot be carried.
  CarriedState(torch::nn::Module& model, torch::optim::Optimizer& optimizer, Named extras)
      : model_(model), optimizer_(optimizer), extras_(std::move(extras)) {
    OptimizerEntry trial;
    visit_members(optimizer_, trial, [](const char* /*name*/, auto& /*member*/) {});
    const std::vector<torch::Tensor> own = model_.parameters();
    for_each_parameter([&](const std::string& /*prefix*/, const torch::Tensor& parameter) {
      if (std::ranges::none_of(own, [&](const auto& other) { return other.is_same(parameter); })) {
        throw UsageError("the optimizer has a parameter that is not registered in the model.");
      }
    });
    capture();
  }

  Snapshot capture() override {
    captured_ = fixed_tensors();
    for_each_parameter([&](const std::string& prefix, const torch::Tensor& parameter) {
      const auto entry = optimizer_.state().find(parameter.unsafeGetTensorImpl());
      if (entry == optimizer_.state().end()) return;
      visit_members(optimizer_, entry->second, [&](const char* name, const auto& member) {
        if (torch::Tensor value = as_tensor(member); value.defined())
          captured_[prefix + name] = value;
      });
    });
    std::vector<double> rates;
    for (const auto& group : optimizer_.param_groups()) rates.push_back(group.options().get_lr());
    captured_["optimizer.lr"] = torch::tensor(rates, torch::kFloat64);
    std::string trained;
    for (const torch::Tensor& each : model_.parameters())
      trained += each.requires_grad() ? '1' : '0';
    return {views_of(captured_),
            {{"optimizer", optimizer_kind()},
             {"training", modes_of(model_)},
             {"requires_grad", trained}}};
  }

  void restore(const Snapshot& snapshot) override {
    std::map<std::string, std::string> fields;
    for (const Field& field : snapshot.fields) fields[field.name] = field.value;
    Named given = borrow(snapshot.tensors);
    fill(fixed_tensors(), given);
    const std::vector<torch::Tensor> parameters = model_.parameters();
    if (fields["optimizer"] != optimizer_kind() ||
        fields["training"].size() != modes_of(model_).size() ||
        fields["requires_grad"].size() != parameters.size()) {
      throw MismatchError("the job has other modules or another optimizer than this program.");
    }
    restore_optimizer(given);
    if (!given.empty()) {
      throw MismatchError("the job's state has " + given.begin()->first +
                          ", and this program not.");
    }
    set_modes(model_, fields["training"]);
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      parameters[i].set_requires_grad(fields["requires_grad"][i] == '1');
    }
  }

 private:
  static torch::Tensor as_tensor(const torch::Tensor& tensor) { return tensor; }
  static torch::Tensor as_tensor(std::int64_t count) { return torch::tensor(count, torch::kInt64); }
  static void assign(torch::Tensor& member, const torch::Tensor& value) { member = value.clone(); }
  static void assign(std::int64_t& member, const torch::Tensor& value) {
    member = value.item().toLong();
  }

  [[nodiscard]] std::string optimizer_kind() const {
    return c10::demangle(typeid(optimizer_).name());
  }

  [[nodiscard]] Named fixed_tensors() const {
    Named tensors;
    for (const auto& [name, tensor] : weights_of(model_)) tensors["model." + name] = tensor;
    for (const auto& [name, tensor] : extras_) tensors["state." + name] = tensor;
    return tensors;
  }

  template <class Take>
  void for_each_parameter(Take take) const {
    std::size_t number = 0;
    for (const auto& group : optimizer_.param_groups()) {
      for (const torch::Tensor& parameter : group.params()) {
        take("optimizer." + std::to_string(number++) + ".", parameter);
      }
    }
  }

  void restore_optimizer(Named& given) {
    auto& groups = optimizer_.param_groups();
    const torch::Tensor rates = torch::empty({std::ssize(groups)}, torch::kFloat64);
    fill({{"optimizer.lr", rates}}, given);
    for (std::size_t i = 0; i < groups.size(); ++i) {
      groups[i].options().set_lr(rates.data_ptr<double>()[i]);
    }
    optimizer_.state().clear();
    for_each_parameter([&](const std::string& prefix, const torch::Tensor& parameter) {
      const auto first = given.lower_bound(prefix);
      if (first == given.end() || !first->first.starts_with(prefix)) return;
      OptimizerEntry& entry = optimizer_.state()[parameter.unsafeGetTensorImpl()];
      visit_members(optimizer_, entry, [&](const char* name, auto& member) {
        if (const auto stored = given.extract(prefix + name)) assign(member, stored.mapped());
      });
    });
  }

  torch::nn::Module& model_;
  torch::optim::Optimizer& optimizer_;
  Named extras_;
  Named captured_;
};

}  // namespace ripstop::libtorch::detail
