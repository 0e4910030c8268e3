// A fused update, shared among the workers of a host.
//
// Each worker updates one slice of the blocks, and writes that slice's new moments and deltas into
// a buffer that it has offered for the step. The others apply the deltas to their own weights as
// they appear. No message is needed, for after the commit every worker has all that the whole
// update reads: the sums, and the moments of the step before, which lie in other buffers. So if a
// slice stops growing, whether its worker is dead, frozen or slow, each worker that needs the rest
// computes it into its own buffer, with the same bits.
//
// Cost per worker, for N bytes of parameters, P partial sums and W workers, with Adam: it reads
// (P + 2) * N / W and writes 3 * N / W for its slice, reads the other deltas, and changes N of
// weights in place. The host holds two versions of the moments and the deltas, whatever W is.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/joined_view.h"
#include "collective/update_work.h"
#include "worker/buffer_pool.h"
#include "worker/session.h"

namespace ripstop {

using Offers = std::vector<std::shared_ptr<const Buffer>>;

class FusedUpdate {
 public:
  explicit FusedUpdate(Session& session) : session_(session), pool_(session.link()) {}

  /// Readies a buffer for the update that follows the next pass, if one is `wanted`.
  std::optional<BufferId> offer(std::span<const Parameter> parameters, bool wanted);

  /// Whether this worker would share the work with those who have made `offers`.
  [[nodiscard]] bool shared_among(const Offers& offers) const;

  /// As `Job::update`.
  UpdateOutcome run(const CommittedSums& gradient, const Offers& offers,
                    std::span<const ParameterUpdate> updates, const UpdateOptions& options);

  /// As `Job::moment`.
  const float* moment(std::size_t parameter, std::size_t index);
  /// Whether the address is within a moment that it has given.
  [[nodiscard]] bool shows(const void* address) const;

 private:
  /// A worker's buffer, as an update arranges it.
  class Slate;
  /// The buffer that has the moments from the segment before up to block `end`.
  struct Segment {
    std::size_t end;
    std::shared_ptr<const Buffer> buffer;
  };

  void check(std::span<const ParameterUpdate> updates, bool shared) const;
  UpdateOutcome run_alone(UpdateWork& work, std::span<const ParameterUpdate> updates);
  UpdateOutcome run_shared(UpdateWork& work, const Offers& offers,
                           std::span<const ParameterUpdate> updates);
  void measure_together(UpdateWork& work, const Offers& offers);
  [[nodiscard]] Moments moments_before(const ParameterUpdate& update, std::size_t block,
                                       std::size_t begin) const;

  Session& session_;
  BufferPool pool_;
  std::uint32_t recalls_ = 0;
  BlockGrid grid_;
  std::shared_ptr<const Buffer> offered_;  // Until it is used.
  std::vector<double> squares_;

  // Of the last update, if it was shared.
  std::vector<WorkerId> mates_;
  BlockGrid held_grid_;
  std::vector<Segment> held_;
  std::array<std::optional<JoinedView>, 2> views_;
};

}  // namespace ripstop
