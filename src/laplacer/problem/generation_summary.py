"""What a plan for `new_tokens` gives, in words."""

from laplacer.problem.generation_facts import generation_facts
from laplacer.problem.plan_data import PlanData
from laplacer.problem.units import format_bytes, format_seconds


def generation_lines(plan: PlanData) -> list[str]:
    """For the summary. Empty if the plan's graph does not generate."""
    if (facts := generation_facts(plan.graph_info)) is None:
        return []
    cache = format_bytes(sum(facts.cache.values()))
    lines = [
        f"{facts.new_tokens:,} new tokens after a prompt of {facts.prompt_length:,}, "
        f"at a batch of {facts.samples:,}, with {cache} of cache"
    ]
    if figures := plan.generation:
        rate = figures.tokens_per_second
        lines += [
            f"first token after {format_seconds(figures.first_token_time)}, "
            f"then {rate:,.1f} tokens/s ({rate / facts.samples:,.1f} for each sample)",
            f"the largest batch that fits this plan is {figures.largest_batch:,}",
        ]
    return [f"  {'' if index else 'generation':<13}{line}" for index, line in enumerate(lines)]
