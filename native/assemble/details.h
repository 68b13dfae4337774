#pragma once

#include <memory>
#include <unordered_map>

#include "assemble/memory.h"
#include "assemble/pad_ids.h"

namespace otelprof {

// Adds to a deep step's nodes what is known of their ops, modules and call sites.
class DetailCollector {
 public:
  DetailCollector(Memory& memory, Losses& losses) : memory_(memory), losses_(losses) {}

  void add(const Ranges::Place& place, const Stamp& stamp, const OpDescription& op);
  void add(const Ranges::Place& place, const Stamp& stamp, const CollectiveDescription& collective);
  void add(const Ranges::Place& place, const Stamp& stamp, const ModuleClass& module);
  void add(const Stamp& stamp, const CallSite& site);
  static void add(const Ranges::Place& place, const OpMeasures& measures);
  // Null if it is not known.
  const std::shared_ptr<const Callers>& callers_of(ThreadId thread) { return callers_[thread]; }
  PadIds& pad_ids() { return pad_ids_; }
  void forget_all() { callers_.clear(); }
  void forget(ThreadId thread) { callers_.erase(thread); }

 private:
  Memory& memory_;
  Losses& losses_;
  PadIds pad_ids_;
  std::unordered_map<ThreadId, std::shared_ptr<const Callers>> callers_;
};

}  // namespace otelprof
