#include "session/termination.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <ctime>

namespace otelprof::termination {
namespace {

// A forked child inherits these, but not the timer.
std::atomic<pid_t> timer_owner = 0;
timer_t timer{};
std::atomic<pid_t> pending_in = 0;

// The default action is back in place as this begins.
void put_off(int /*signal*/) {
  constexpr itimerspec kLongestDelay{.it_value = {.tv_sec = 1}};
  pending_in = getpid();
  if (timer_owner != getpid() || timer_settime(timer, 0, &kLongestDelay, nullptr) != 0) {
    deliver();
  }
}

bool has_timer() {
  sigevent event{.sigev_signo = SIGTERM, .sigev_notify = SIGEV_SIGNAL};
  if (timer_owner != getpid() && timer_create(CLOCK_MONOTONIC, &event, &timer) == 0) {
    timer_owner = getpid();
  }
  return timer_owner == getpid();
}

}  // namespace

void delay(bool on) {
  struct sigaction action{};
  if (sigaction(SIGTERM, nullptr, &action) == 0 && action.sa_handler == (on ? SIG_DFL : put_off) &&
      has_timer()) {
    action = {};
    action.sa_handler = on ? put_off : SIG_DFL;
    action.sa_flags = on ? static_cast<int>(SA_RESETHAND | SA_RESTART) : 0;
    sigaction(SIGTERM, &action, nullptr);
  }
  if (!on && is_pending()) {
    deliver();
  }
}

bool is_pending() { return pending_in != 0 && pending_in == getpid(); }

void deliver() { kill(getpid(), SIGTERM); }

}  // namespace otelprof::termination
