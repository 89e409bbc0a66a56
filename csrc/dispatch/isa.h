// Chooses the instruction set at run time. Python calls these functions through ctypes.
#pragma once

#pragma GCC visibility push(default)
extern "C" {
// Lists the instruction sets in this build, best first. Returns null past the last.
const char* backend_plugin_isa_name(int index);
bool backend_plugin_isa_runs_here(const char* name);
// Returns false, and changes nothing, if this CPU cannot run that instruction set. Until this is
// called, the best one is in use.
bool backend_plugin_select_isa(const char* name);
const char* backend_plugin_selected_isa();
// Whether the CPU has AMX, but the operating system does not let this process use it.
bool backend_plugin_amx_is_denied();
}
#pragma GCC visibility pop
