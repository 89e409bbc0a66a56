// Run-time choice of the instruction set. Python calls these through ctypes.
#pragma once

#pragma GCC visibility push(default)
extern "C" {
// The instruction sets in this build, best first. Null past the last.
const char* backend_plugin_isa_name(int index);
bool backend_plugin_isa_runs_here(const char* name);
// Returns false, and changes nothing, if this CPU cannot run it. The best one is the default.
bool backend_plugin_select_isa(const char* name);
const char* backend_plugin_selected_isa();
}
#pragma GCC visibility pop
