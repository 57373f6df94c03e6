//! The messages that a router has read and not yet settled.
//!
//! Nodes complete messages in any order. The window settles them in the order of the source.

use std::collections::VecDeque;

use lina_core::{Error, Message, Result, codec};

use crate::forwarding::{MAX_BATCH_MESSAGES, MessageSource};

const MAX_MESSAGES: usize = 8192;
const MAX_BYTES: usize = 32 << 20;
/// Reading pauses until this many messages fit, which avoids small batches.
const MIN_READ_CAPACITY: usize = MAX_BATCH_MESSAGES / 4;

pub(super) enum EntryState {
    Pending,
    Forwarded,
    /// Stored in an overflow spool.
    Spilled,
    Failed(Error),
}

struct Entry {
    message: Message,
    state: EntryState,
}

/// Each message has a position, which counts from the first message that the router read.
#[derive(Default)]
pub(super) struct RouterWindow {
    entries: VecDeque<Entry>,
    /// The position of `entries[0]`.
    first_position: u64,
    byte_count: usize,
}

impl RouterWindow {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Returns how many messages to read next.
    pub(super) fn read_capacity(&self) -> usize {
        let capacity = MAX_MESSAGES.saturating_sub(self.entries.len()).min(MAX_BATCH_MESSAGES);
        if self.byte_count >= MAX_BYTES || capacity < MIN_READ_CAPACITY { 0 } else { capacity }
    }

    /// Adds a pending message, and returns its position.
    pub(super) fn push(&mut self, message: Message) -> u64 {
        let position = self.first_position + self.entries.len() as u64;
        self.byte_count += codec::encoded_len(&message);
        self.entries.push_back(Entry { message, state: EntryState::Pending });
        position
    }

    pub(super) fn get_message(&self, position: u64) -> &Message {
        &self.entries[(position - self.first_position) as usize].message
    }

    pub(super) fn has_key(&self, position: u64) -> bool {
        self.get_message(position).key().is_some()
    }

    pub(super) fn set_state(&mut self, position: u64, state: EntryState) {
        self.entries[(position - self.first_position) as usize].state = state;
    }

    /// Settles in `source` every message before the first pending one, and removes those messages.
    /// Consecutive messages in the same state are settled with one call.
    pub(super) fn settle_completed(&mut self, source: &mut impl MessageSource) -> Result<()> {
        while let Some(first_entry) = self.entries.front() {
            let count = match first_entry.state {
                EntryState::Pending => break,
                EntryState::Forwarded => {
                    let count = self.count_leading(|state| matches!(state, EntryState::Forwarded));
                    source.settle_forwarded(count)?;
                    count
                }
                EntryState::Spilled => {
                    let count = self.count_leading(|state| matches!(state, EntryState::Spilled));
                    source.settle_spilled(count)?;
                    count
                }
                EntryState::Failed(_) => {
                    let reasons = self.collect_leading_errors();
                    let count = reasons.len();
                    source.settle_parked(reasons)?;
                    count
                }
            };

            for entry in self.entries.drain(..count) {
                self.byte_count -= codec::encoded_len(&entry.message);
            }
            self.first_position += count as u64;
        }
        Ok(())
    }

    fn count_leading(&self, predicate: impl Fn(&EntryState) -> bool) -> usize {
        self.entries.iter().take_while(|entry| predicate(&entry.state)).count()
    }

    fn collect_leading_errors(&self) -> Vec<Error> {
        let errors = self.entries.iter().map_while(|entry| match &entry.state {
            EntryState::Failed(error) => Some(error.clone()),
            _ => None,
        });
        errors.collect()
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Records one string for each settled message.
    #[derive(Default)]
    struct RecordingSource {
        settlements: Vec<String>,
        call_count: usize,
        is_failing: bool,
    }

    impl RecordingSource {
        fn record(&mut self, settlements: impl Iterator<Item = String>) -> Result<()> {
            if self.is_failing {
                return Err(Error::invalid("injected error"));
            }
            self.call_count += 1;
            self.settlements.extend(settlements);
            Ok(())
        }
    }

    impl MessageSource for RecordingSource {
        async fn wait_for_messages(&mut self) -> bool {
            false
        }
        async fn read_batch(&mut self, _max_count: usize) -> Result<Option<Vec<Message>>> {
            Ok(None)
        }
        fn settle_forwarded(&mut self, count: usize) -> Result<()> {
            self.record(repeat_n("forwarded".into(), count))
        }
        fn settle_spilled(&mut self, count: usize) -> Result<()> {
            self.record(repeat_n("spilled".into(), count))
        }
        fn settle_parked(&mut self, reasons: Vec<Error>) -> Result<()> {
            self.record(reasons.iter().map(Error::to_string))
        }
        fn rewind(&mut self) {}
        fn set_last_error(&mut self, _error: Option<&Error>) {}
    }

    fn create_window(message_count: usize) -> RouterWindow {
        let mut window = RouterWindow::default();
        for _ in 0..message_count {
            window.push(Message::new("body"));
        }
        window
    }

    #[test]
    fn capacity_is_zero_near_message_limit() {
        assert_eq!(create_window(0).read_capacity(), MAX_BATCH_MESSAGES);
        let mut window = create_window(MAX_MESSAGES - MIN_READ_CAPACITY);
        assert_eq!(window.read_capacity(), MIN_READ_CAPACITY);
        window.push(Message::new("body"));
        assert_eq!(window.read_capacity(), 0);
    }

    #[test]
    fn capacity_is_zero_at_byte_limit() {
        let mut window = RouterWindow::default();
        window.push(Message::new(vec![0; MAX_BYTES]));
        assert_eq!(window.read_capacity(), 0);
    }

    #[test]
    fn consecutive_entries_in_same_state_are_settled_in_one_call() {
        let mut window = create_window(5);
        let mut source = RecordingSource::default();
        for position in [0, 1, 2, 4] {
            window.set_state(position, EntryState::Forwarded);
        }
        window.settle_completed(&mut source).unwrap();
        assert_eq!(source.settlements, ["forwarded"; 3]);
        assert_eq!(source.call_count, 1);
    }

    #[test]
    fn entries_remain_when_source_fails() {
        let mut window = create_window(1);
        window.set_state(0, EntryState::Forwarded);
        let mut source = RecordingSource { is_failing: true, ..RecordingSource::default() };
        assert!(window.settle_completed(&mut source).is_err());
        assert!(!window.is_empty());
    }

    #[test]
    fn completed_prefix_is_settled_in_source_order() {
        const MESSAGE_COUNT: usize = 60;
        for seed in 0..200 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut window = RouterWindow::default();
            let mut source = RecordingSource::default();
            let mut pending_positions = Vec::new();
            // One element per position, which is `None` while the message is pending.
            let mut completions: Vec<Option<String>> = Vec::new();

            while completions.len() < MESSAGE_COUNT || !pending_positions.is_empty() {
                if completions.len() < MESSAGE_COUNT && rng.random_bool(0.5) {
                    let message = Message::new(completions.len().to_string());
                    pending_positions.push(window.push(message));
                    completions.push(None);
                } else if !pending_positions.is_empty() {
                    let index = rng.random_range(0..pending_positions.len());
                    let position = pending_positions.swap_remove(index);
                    assert_eq!(window.get_message(position).text().unwrap(), position.to_string());
                    let reason = format!("failure {position}");
                    let (state, completion) = match rng.random_range(0..3) {
                        0 => (EntryState::Forwarded, "forwarded".into()),
                        1 => (EntryState::Spilled, "spilled".into()),
                        _ => (EntryState::Failed(Error::invalid(&reason)), reason),
                    };
                    window.set_state(position, state);
                    completions[position as usize] = Some(completion);
                }

                window.settle_completed(&mut source).unwrap();
                let expected: Vec<_> = completions.iter().map_while(Clone::clone).collect();
                assert_eq!(source.settlements, expected, "seed {seed}");
            }
            assert!(window.is_empty(), "seed {seed}");
            assert_eq!(window.byte_count, 0, "seed {seed}");
        }
    }
}
