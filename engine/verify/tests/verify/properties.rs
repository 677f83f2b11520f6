use collsynth_model::{Kind, Program, Protocol};
use collsynth_verify::{Properties, verify};

use crate::notation::{in_place, program};
use crate::programs::{crowded_allgather, fused_round_trip, ring_allreduce, round_trip};

const ALL: Properties = Properties {
    keeps_input: true,
    same_sum_order: true,
    survives_splitting: true,
    ordered_within_ranks: true,
    either_placement: true,
};
const ONE_PLACEMENT: Properties = Properties { either_placement: false, ..ALL };

fn properties(program: Program) -> Properties {
    verify(program).unwrap().properties()
}

#[test]
fn a_ring_has_them_all() {
    assert_eq!(properties(ring_allreduce()), ALL);
    assert_eq!(properties(in_place(ring_allreduce())), ONE_PLACEMENT);
}

#[test]
fn one_rank_in_place_needs_no_steps() {
    for kind in Kind::STANDARD {
        assert_eq!(properties(in_place(program(kind, 1, 2, ""))), ONE_PLACEMENT);
        assert!(verify(program(kind, 1, 2, "")).is_err());
    }
}

#[test]
fn summing_into_the_input_does_not_keep_it() {
    let reduce = program(Kind::Reduce, 2, 1, "0 from 1: rrc i0 i0; cpy i0 o0 \n 1 to 0: s i0");
    assert_eq!(properties(reduce), Properties { keeps_input: false, ..ALL });
}

#[test]
fn the_order_of_a_sum_is_taken_up_to_commutativity() {
    let with_last_rank = |adds: &str| {
        let text = format!(
            "0 from 1 to 1: s i0; rrc i0 o0
             0 from 2 to 2: s i0; rrc o0 o0 after 0.1
             1 from 0 to 0: s i0; rrc i0 o0
             1 from 2 to 2: s i0; rrc o0 o0 after 0.1
             2 from 0 to 0: s i0; r s0
             2 from 1 to 1: s i0; r o0; {adds}"
        );
        properties(program(Kind::Allreduce, 3, 1, &text)).same_sum_order
    };
    assert!(with_last_rank("re s0 o0 after 0.1; re i0 o0"));
    assert!(!with_last_rank("re i0 o0; re s0 o0 after 0.1"));
}

#[test]
fn three_chunks_fit_a_connection_only_as_two_messages() {
    assert_eq!(properties(crowded_allgather()), Properties { survives_splitting: false, ..ALL });
    assert_eq!(properties(Program { protocol: Protocol::Ll, ..crowded_allgather() }), ALL);
}

#[test]
fn an_answer_is_ordered_after_its_question_only_through_another_rank() {
    for program in [round_trip(), fused_round_trip()] {
        let unordered = Properties { ordered_within_ranks: false, ..ONE_PLACEMENT };
        assert_eq!(properties(program), unordered);
    }
}
