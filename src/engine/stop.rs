//! Ending a text at a stop sequence, as its pieces arrive.

use anyhow::{Result, ensure};

const MAX_SEQUENCES: usize = 16;
const MAX_SEQUENCE_BYTES: usize = 256;

/// By default it has no sequences.
#[derive(Clone, Default)]
pub struct StopFilter {
    sequences: Vec<String>,
    /// The end of the text, which may yet become a sequence.
    held: String,
    pub has_stopped: bool,
}

impl StopFilter {
    pub fn new(mut sequences: Vec<String>) -> Result<Self> {
        sequences.retain(|sequence| !sequence.is_empty());
        ensure!(
            sequences.len() <= MAX_SEQUENCES && sequences.iter().all(|sequence| sequence.len() <= MAX_SEQUENCE_BYTES),
            "`stop` takes at most {MAX_SEQUENCES} sequences of at most {MAX_SEQUENCE_BYTES} bytes"
        );
        Ok(Self { sequences, held: String::new(), has_stopped: false })
    }

    pub fn can_stop(&self) -> bool {
        !self.sequences.is_empty()
    }

    /// The text that is now known to lie before any sequence.
    pub fn push(&mut self, piece: &str) -> String {
        if self.has_stopped {
            return String::new();
        }
        self.held += piece;
        if let Some(start) = self.sequences.iter().filter_map(|sequence| self.held.find(sequence)).min() {
            self.has_stopped = true;
            self.held.truncate(start);
            return std::mem::take(&mut self.held);
        }
        let may_open = |&start: &usize| self.sequences.iter().any(|sequence| sequence.starts_with(&self.held[start..]));
        let safe = self.held.char_indices().map(|(start, _)| start).find(may_open).unwrap_or(self.held.len());
        self.held.drain(..safe).collect()
    }

    /// [`Self::push`] for the last piece.
    pub fn finish(&mut self, piece: &str) -> String {
        self.push(piece) + &std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::StopFilter;

    #[test]
    fn text_is_held_back_only_while_it_may_become_a_sequence() {
        let mut filter = StopFilter::new(vec!["é!".into(), "END".into()]).unwrap();
        let released = ["café", " E", "N", "Ds", "more"].map(|piece| filter.push(piece));
        assert_eq!(released, ["caf", "é ", "", "", ""]);
        assert!(filter.has_stopped);

        let mut filter = StopFilter::new(vec!["END".into()]).unwrap();
        assert_eq!([filter.push("the E"), filter.finish("N")], ["the ", "EN"]);
        assert!(!filter.has_stopped);
    }
}
