"""The least source that drift's checks of message fields need, in vLLM and in the plugin."""

VLLM_SIDE = """
    class NewRequestData:
        name = ""
    class CachedRequestData:
        names = ()
    class GrammarOutput:
        mask = None
    class SchedulerOutput:
        new: list[NewRequestData]
        cached: CachedRequestData
"""
PLUGIN_SIDE = """
    from vllm.messages import GrammarOutput, SchedulerOutput
    from vllm.sampling import SamplingParams
    HANDLED_FIELDS = {"seed"}
    REFUSED_FIELDS = {}
    def read(step: SchedulerOutput, grammar: GrammarOutput, params: SamplingParams):
        return step.new[0].name, step.cached.names, grammar.mask, params.seed
"""
