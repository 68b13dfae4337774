// Finds the line of the user's code that a deep step's op or module comes from. A thread's frames stand still
// while it is in an op, so it reads its own with no GIL and no hook in the interpreter.
#pragma once

#include "python/interpreter.h"

namespace otelprof::python::call_sites {

// For each session, before its first op.
void begin_session(const Libraries& libraries);
// Records the calling thread's site, if that has changed.
void emit() noexcept;

}  // namespace otelprof::python::call_sites
