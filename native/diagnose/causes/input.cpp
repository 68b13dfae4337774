#include <algorithm>

#include "diagnose/causes.h"

namespace otelprof::causes {

const Cause kInput{
    "input",
    [](const Step& step, const Baseline& baseline) {
      const InputSize& input = step.evidence.input;
      const InputSize& usual = baseline.usual_input();
      if (usual.elements == 0 || 4 * input.elements < 5 * usual.elements) {
        return Excess{};
      }
      Nanos compute = step.gpu.timing.paces_step ? 0 : baseline.excess_on_device(step);
      for (const Phase phase : {Phase::Forward, Phase::NoGrad, Phase::Backward}) {
        compute += baseline.excess(step, phase);
      }
      // Attention's time grows with the square of the length, and a batch that outgrows a cache costs more
      // still.
      const double factor = static_cast<double>(input.elements) / static_cast<double>(usual.elements);
      const double at_most =
          std::min(1.5 * (factor * factor - 1) * static_cast<double>(baseline.usual()), 1e18);
      const bool same_shape = input.shape() == usual.shape();
      return Excess{std::min(compute, static_cast<Nanos>(at_most)),
                    same_shape ? "its model was given " + std::to_string(input.elements) + " elements in " +
                                     std::to_string(input.calls) + " calls, against a usual " +
                                     std::to_string(usual.elements)
                               : "its input was " + input.shape() + ", against a usual " + usual.shape()};
    },
    true};

}  // namespace otelprof::causes
