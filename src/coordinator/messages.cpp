#include "coordinator/messages.h"

#include "base/overloaded.h"

namespace ripstop {
namespace {

std::vector<BufferId> listed(const std::optional<BufferId>& id) {
  return id ? std::vector{*id} : std::vector<BufferId>{};
}

std::vector<BufferId> sums_of(const std::vector<Piece>& pieces) {
  std::vector<BufferId> sums;
  for (const Piece& piece : pieces) {
    if (piece.sum) sums.push_back(*piece.sum);
  }
  return sums;
}

}  // namespace

std::vector<BufferId> buffers_named_in(const ToWorker& message) {
  return std::visit(
      Overloaded{[](const Skip& skip) { return listed(skip.file); },
                 [](const Admit& admit) { return admit.state; },
                 [](const Baton& baton) { return std::vector{baton.buffer}; },
                 [](const Reduce& reduce) { return sums_of(reduce.pieces); },
                 [](const Exchange& exchange) { return sums_of(exchange.pieces); },
                 [](const Commit& commit) {
                   std::vector<BufferId> named = sums_of(commit.pieces);
                   named.insert(named.end(), commit.slices.begin(), commit.slices.end());
                   named.insert(named.end(), commit.tensors.begin(), commit.tensors.end());
                   named.insert(named.end(), commit.offers.begin(), commit.offers.end());
                   return named;
                 },
                 [](const auto& /*other*/) { return listed({}); }},
      message);
}

std::vector<BufferId> buffers_to_upload(const ToCoordinator& message) {
  return std::visit(
      Overloaded{[](const Captured& captured) {
                   return captured.for_own_host ? listed({}) : listed(captured.state);
                 },
                 [](const Computed& computed) { return listed(computed.piece.tensors); },
                 [](const Failed& failed) { return listed(failed.last_good); },
                 [](const Export& file) { return listed(file.buffer); },
                 [](const auto& /*other*/) { return listed({}); }},
      message);
}

}  // namespace ripstop
