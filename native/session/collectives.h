// Keeps the process's `Trail`, and tells the recorder of each collective. Any of torch's threads may call in.
// One mutex, held only for a few stores, guards everything.
//
// Sequence numbers must agree across ranks, so counting goes on between sessions.
#pragma once

#include <memory>

#include "channel/channel.h"

namespace otelprof::collectives {

// Null takes the trail back from the last channel.
void share_through(const std::shared_ptr<Channel>& channel);
// `write_site` gives the calling thread's line, without the GIL.
void find_sites_with(void (*write_site)(Trail::CallSite& site));

// Some collective has been launched, and no group has settings under which a dump can crash.
bool may_dump_flight_recorder();

// See `OtelprofCore`.
int32_t find_group(const OtelprofGroup* group);
int32_t add_group(const OtelprofGroup* group);
uint64_t begin_launch(const OtelprofLaunch* launch);
void end_launch(uint64_t ticket, OtelprofLaunched outcome);
void end_work(uint64_t ticket, bool has_failed);

// A range that the launch itself opens, such as `gloo:recv`, lasts as long as the work does on the host.
void range_began(uint64_t token);
void range_ended(uint64_t token);
// A wait for some collective has raised.
void wait_failed();

}  // namespace otelprof::collectives
