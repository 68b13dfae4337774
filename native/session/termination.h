// A pool ends its idle workers with SIGTERM, often within a millisecond of their last step. So between two
// tasks that signal is put off until the last steps have been published, for a second at most.
#pragma once

namespace otelprof::termination {

// It does nothing if the job has a handler of its own. A signal that was put off is delivered when this ends.
void delay(bool on);
bool is_pending();
// Ends the process, as the signal would have.
void deliver();

}  // namespace otelprof::termination
