#pragma once

#include <map>
#include <string>
#include <utility>

#include "model/step.h"

namespace otelprof {

// The samples, tokens and other work that the user, a trainer or a `DataLoader` has counted.
class WorkCounts {
 public:
  // `step` is null between marked steps.
  void add(Step* step, std::string_view unit, const Work& work) {
    add(step, unit, work.amount, work.from_trainer ? Source::Trainer : Source::User);
  }

  // A batch counts only once it is used, since it may be fetched for an evaluation, or only to be skipped.
  void fetched(int64_t samples, bool in_start_up) {
    const bool is_stale = std::exchange(ran_without_gradients_, false) || in_start_up;
    unused_samples_ = (is_stale ? 0 : unused_samples_) + static_cast<double>(samples);
  }
  void called_model(bool with_grad) { ran_without_gradients_ = !with_grad; }
  void use_fetched(Step& step) {
    if (unused_samples_ != 0) {
      add(&step, "samples", std::exchange(unused_samples_, 0), Source::Loader);
    }
  }

  [[nodiscard]] const SortedMap<double>& all() const { return all_; }
  [[nodiscard]] const SortedMap<double>& outside_steps() const { return outside_steps_; }

 private:
  static constexpr size_t kMaxUnits = 16;
  // The counts of each give way to those of a later one.
  enum class Source : uint8_t { Loader, Trainer, User };

  void add(Step* step, std::string_view unit, double amount, Source source) {
    auto& [label, total] = entry_for(all_, unit, kMaxUnits);
    Source& best = sources_.try_emplace(label, source).first->second;
    if (source < best) {
      return;
    }
    double& part = (step != nullptr ? step->work : outside_steps_)[label];
    // The lesser source may have counted this very batch. A loop may also count a batch after its step.
    if (const Source lesser = std::exchange(best, source); lesser != source) {
      total = lesser == Source::Loader ? 0 : total - part;
      part = 0;
    }
    total += amount;
    part += amount;
  }

  SortedMap<double> all_;
  SortedMap<double> outside_steps_;
  std::map<std::string, Source> sources_;
  double unused_samples_ = 0;
  bool ran_without_gradients_ = false;
};

}  // namespace otelprof
