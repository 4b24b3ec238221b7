"""Kernels that are causal-only, decode-only or of one shape: the right ones conform, and the faulty ones are caught."""

import math
from dataclasses import dataclass

import tilewise
from tilewise.conformance.targets import FunctionTarget

from . import BY_NAME, REPORTED
from .features import Features, at_most, between
from .seeds import cases_under
from .specimen import Specimen
from .trial import Trial

FEWEST_CASES = 100


def _exclude(a, b):
    """Whether no call meets both of two conditions on one feature."""
    if not isinstance(a, dict):
        return a != b
    return any(x.get("min", 0) > y.get("max", math.inf) for x, y in ((a, b), (b, a)))


@dataclass(frozen=True)
class Narrowing:
    declared: dict
    inside: dict  # the same, as a trigger
    impossible: dict  # by reason, the faults that no call inside it shows, besides those whose trigger says so

    def can_show(self, fault):
        trigger = fault.trigger if fault in REPORTED else {}
        apart = any(_exclude(x, self.inside[name]) for name, x in trigger.items() if name in self.inside)
        return not apart and fault.name not in " ".join(self.impossible.values()).split()


NARROWINGS = {
    "causal-only": Narrowing(
        {"always": ["causal"]},
        {"causal": True},
        {
            "right under causal": """
                always_causal backward_always_causal right_exclusive sides_swapped alibi_signed
                cross_attention_weighs_padding_of_short_keys window_needs_another_mask
            """
        },
    ),
    "decode-only": Narrowing(
        {"max_queries": 1},
        {"queries": at_most(1)},
        {
            "needs a second query": """
                packed_offset_from_longest masks_one_diagonal_tile future_counts_in_total first_tile_from_last_row
                rows_follow_first_block hides_by_multiplying max_shared_by_rows first_row_decides_rescale
                bias_rows_not_broadcast bias_transposed packed_group_takes_wrong_rows causal_rows_divided_by_group
                block_row_divided_by_group transposed_heads_all_land_on_first fused_grouped_qkv_read_without_gaps
                cross_attention_weighs_padding_of_short_keys
            """,
            "needs a whole tile of queries, or more": """
                late_rows_see_next_key acc_kept_between_row_tiles bias_of_first_row_tile queries_of_first_tile
                row_index_in_uint16 row_tail_unwritten dk_of_last_row_tile backward_drops_row_tail
                only_padding_makes_views_dense
            """,
            "needs a mask of 2^16 entries, which one query has only on more keys than a masked case": """
                offset_into_a_large_mask_wraps stride_between_large_masks_turns_negative
            """,
        },
    ),
    "one shape": Narrowing(
        {
            **{"batch": 2, "heads": 6, "kv_heads": 2, "queries": 70, "keys": 289},
            **{"head_dims": [72], "options": list(Specimen.options)},
        },
        {
            **{name: between(n, n) for name, n in {"batch": 2, "heads": 6, "queries": 70, "head_dim": 72}.items()},
            **{"keys": at_most(289), "group": between(3, 3), "packed": False},
        },
        {
            "needs 512 keys or more": """
                drops_tail_of_long_rows drops_last_full_tile padding_leaks_in_long_rows long_parts_merged_in_base_2
                merge_without_max merge_trusts_lse parts_not_divided sink_in_every_split key_index_in_int16
                key_index_in_uint16 key_position_in_int16 length_in_uint16
            """,
            "needs over 128 queries": """
                late_rows_see_next_key bias_of_first_row_tile row_index_in_uint16 dk_of_last_row_tile
                backward_drops_row_tail
            """,
            "needs 4 queries or fewer": """
                few_queries_skip_causal cap_lost_when_decoding interleaved_when_decoding raises_on_one_query
            """,
            "needs an Nk that is Nq, 0 or a multiple of 64": """
                bias_transposed raises_without_keys padding_overflows_at_odd_64s only_padding_makes_views_dense
                fused_grouped_qkv_read_without_gaps masked_half_tile_gives_nan_dq_at_low_lse
                self_attention_reads_bias_as_a_mask
            """,
            "needs a mask of over 2^16 entries": "offset_into_a_large_mask_wraps",
            "needs a Dv that is not D": """
                groups_with_another_value_size_abort small_masked_batches_merge_at_the_width_of_keys
            """,
            "needs one query more than whole tiles": "lone_last_row_of_shared_keys_not_causal",
            "needs another head size": "scale_from_dv channels_in_eights at_most_128_channels dv_taken_for_d",
            "needs another batch size": "batch_index_in_8_bits last_odd_sequence_unwritten",
            "needs packed sequences": """
                packed_offset_from_longest packed_reads_next_token packed_keys_from_start stops_at_empty_sequence
                backward_packed_keys_overlap
            """,
            "rounds only five times in 289 keys, which the budget allows": "dq_summed_in_16_bits",
        },
    ),
}


def only_inside(narrowing):
    """A right kernel that raises on any other call."""

    def refuse(k, _):
        assert not Features(*k.given.values(), k.options).outside(narrowing.inside)
        return range(k.batch)

    return Specimen("narrow", tile=256, rows=256, sequences=refuse)


def right_kernel(name, seed):
    """A summary, and what went wrong."""
    narrowing = NARROWINGS[name]
    report = tilewise.check(only_inside(narrowing), seed=seed, dtypes=["bfloat16"], **narrowing.declared)
    summary = f"{name}: a right kernel exits with {report.exit_status} after {report.summary.passed} cases"
    return summary, [summary] * (report.exit_status != 0 or report.summary.passed < FEWEST_CASES)


def faulty_kernels(name, seed, faulty):
    """Likewise. The faults of the extended contract are not narrowed."""
    narrowing, plain = NARROWINGS[name], BY_NAME["plain"]
    faulty = [fault for fault in faulty if fault.options == plain.options and narrowing.can_show(fault)]
    faulty = [fault for fault in faulty if not fault.needs_checker]
    limits = FunctionTarget(plain, backward=plain.backward, **narrowing.declared).declared.limits
    caught = Trial(cases_under(seed, limits), seed, faulty, screening=True).caught
    summary = f"{name}: {len(caught)} of the {len(faulty)} faults that can occur are caught"
    return summary, [f"{fault} was not caught when {name}, seed {seed}" for fault in faulty if fault not in caught]
