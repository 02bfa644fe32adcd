//! Flattens an Aho-Corasick DFA into the table that `scan_dfa` walks.

use std::mem::offset_of;

use aho_corasick::automaton::{Automaton, StateID};
use aho_corasick::dfa::DFA;
use aho_corasick::{Anchored, Input};
use anyhow::{Result, ensure};

use super::rust::scan_dfa::Dfa;

const MAX_STATE_COUNT: usize = 1 << 16;

/// A case-insensitive matcher for a set of literals.
pub struct Matcher {
    automaton: DFA,
    /// The bytes of a [`Dfa`], up to its last state in use.
    pub table: Vec<u8>,
}

impl Matcher {
    pub fn new(literals: &[Vec<u8>]) -> Result<Self> {
        let automaton = DFA::builder()
            .ascii_case_insensitive(true)
            .prefilter(false)
            .build(literals)?;
        let get_successors = |state| {
            let automaton = &automaton;
            (0..=u8::MAX).map(move |byte| automaton.next_state(Anchored::No, state, byte))
        };

        // A breadth-first search, which keeps the frequently visited shallow states adjacent.
        let mut states = vec![automaton.start_state(Anchored::No)?];
        // State IDs are offsets into the automaton's own table.
        let mut is_visited = vec![false; automaton.memory_usage() / size_of::<StateID>()];
        is_visited[states[0].as_usize()] = true;
        let mut next_index = 0;
        while let Some(&state) = states.get(next_index) {
            let is_new =
                |next: &StateID| !std::mem::replace(&mut is_visited[next.as_usize()], true);
            states.extend(get_successors(state).filter(is_new));
            next_index += 1;
        }
        ensure!(
            states.len() <= MAX_STATE_COUNT,
            "the DFA has {} states, and the benchmark's limit is {MAX_STATE_COUNT}",
            states.len()
        );

        // The sort is stable, so the start state stays first.
        states.sort_by_key(|&state| automaton.is_match(state));
        let first_match_state = states.partition_point(|&state| !automaton.is_match(state));
        let mut index_by_id = vec![0; is_visited.len()];
        for (state, index) in states.iter().zip(0..=u16::MAX) {
            index_by_id[state.as_usize()] = index;
        }
        let mut table = (first_match_state as u32).to_ne_bytes().to_vec();
        table.resize(offset_of!(Dfa, transitions), 0);
        for state in states {
            table.extend(
                get_successors(state).flat_map(|next| index_by_id[next.as_usize()].to_ne_bytes()),
            );
        }
        Ok(Self { automaton, table })
    }

    /// The expected result of `scan_dfa`, from the crate's own search instead of the table.
    pub fn count_match_ends(&self, frame: &[u8]) -> Result<u32> {
        let matches = self
            .automaton
            .try_find_overlapping_iter(Input::new(frame))?;
        let mut end_offsets: Vec<_> = matches.map(|found| found.end()).collect();
        end_offsets.dedup();
        Ok(end_offsets.len() as u32)
    }
}
