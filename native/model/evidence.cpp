#include "model/evidence.h"

#include <algorithm>
#include <span>
#include <tuple>

namespace otelprof {
namespace {

constexpr size_t kMaxSamples = 64;
constexpr size_t kMaxMoments = 2048;

int64_t elements_of(const ModelCall& call) {
  // An expanded tensor can claim more elements than a sum could hold.
  constexpr double kMost = 1e12;
  const double elements = std::reduce(call.sizes.begin(), call.sizes.begin() + call.dimensions, 1.0,
                                      [](double product, double size) { return product * size; });
  return call.dimensions != 0 ? static_cast<int64_t>(std::min(elements, kMost)) : 0;
}

}  // namespace

void InputSize::add(const ModelCall& call) {
  if (call.has_sizes) {
    last_elements = elements_of(call);
    largest = last_elements > elements_of(largest) ? call : largest;
    last_was_single = call.dimensions == 1 || (call.dimensions > 1 && call.sizes[0] == 1);
  }
  last_was_single = last_was_single && !call.with_grad;
  repeat_last(1);
}

void InputSize::repeat_last(int64_t times) {
  calls += times;
  elements += times * last_elements;
  single_sample_passes += last_was_single ? times : 0;
}

std::string InputSize::shape() const {
  std::string text;
  for (const int64_t size : std::span(largest.sizes).first(largest.dimensions)) {
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  }
  return "[" + text + "]";
}

void Evidence::add(StackSample sample) {
  const auto key = [](const StackSample& each) {
    return std::tie(each.site, each.thread, each.phase, each.inside_op, each.in_model, each.may_be_no_grad);
  };
  if (const auto known = std::ranges::find(samples, key(sample), key); known != samples.end()) {
    known->count += sample.count;
    known->time += sample.time;
    known->last_seen = sample.last_seen;
    if (known->moments.size() < kMaxMoments) {
      known->moments.insert(known->moments.end(), sample.moments.begin(), sample.moments.end());
    }
    return;
  }
  if (samples.size() == kMaxSamples) {
    samples.erase(std::ranges::min_element(samples, {}, &StackSample::time));
  }
  samples.push_back(std::move(sample));
}

void Evidence::settle_samples(Phase phase) {
  const auto first_open = [&] { return std::ranges::find(samples, true, &StackSample::may_be_no_grad); };
  for (auto open = first_open(); open != samples.end(); open = first_open()) {
    StackSample sample = std::move(*open);
    samples.erase(open);
    sample.phase = phase;
    sample.may_be_no_grad = false;
    add(std::move(sample));
  }
}

const StackSample* Evidence::longest_sample(bool of_others) const {
  const StackSample* longest = nullptr;
  for (const StackSample& each : samples) {
    if (each.thread.empty() != of_others &&
        (longest == nullptr || each.time - each.usual > longest->time - longest->usual)) {
      longest = &each;
    }
  }
  return longest;
}

void Evidence::append(const Evidence& tail) {
  // This binds every member by name, so a new member does not compile until it is merged here.
  const auto& [its_samples, its_collectives, its_collective, its_reason, its_input, its_workers, its_loader,
               its_padding, its_worker_samples, later_host, later_resident, later_mapped, later_in_children] =
      tail;
  padding += its_padding;
  worker_samples.insert(worker_samples.end(), its_worker_samples.begin(), its_worker_samples.end());
  for (const StackSample& sample : its_samples) {
    add(sample);
  }
  collectives.insert(collectives.end(), its_collectives.begin(), its_collectives.end());
  last_collective = its_collective.empty() ? last_collective : its_collective;
  compile_reason = its_reason.empty() ? compile_reason : its_reason;
  input = {input.calls + its_input.calls,
           input.elements + its_input.elements,
           std::ranges::max(input.largest, its_input.largest, {}, elements_of),
           its_input.last_elements,
           input.single_sample_passes + its_input.single_sample_passes,
           its_input.last_was_single};
  epoch_workers = epoch_workers ? epoch_workers : its_workers;
  evaluated_a_loader = evaluated_a_loader || its_loader;
}

}  // namespace otelprof
