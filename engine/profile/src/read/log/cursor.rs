//! Reads the words and numbers of a message.

use crate::call::MAX_COMMUNICATOR_RANKS;

/// Each byte's value as a digit. A table has no branches, which addresses would mispredict.
const DIGITS: [u8; 256] = {
    let (mut digits, mut byte) = ([u8::MAX; 256], 0u8);
    while byte.is_ascii() {
        if let Some(digit) = (byte as char).to_digit(16) {
            digits[byte as usize] = digit as u8;
        }
        byte += 1;
    }
    digits
};

/// The unread rest of a message.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn after(&mut self, text: &str) -> Option<&mut Self> {
        self.0 = self.0.strip_prefix(text.as_bytes())?;
        Some(self)
    }

    #[inline(always)]
    pub fn number(&mut self, radix: u64) -> Option<u64> {
        let (mut length, mut value) = (0, 0u64);
        for digit in self.0.iter().map(|&byte| u64::from(DIGITS[usize::from(byte)])) {
            if digit >= radix {
                break;
            }
            (length, value) = (length + 1, value.wrapping_mul(radix).wrapping_add(digit));
        }
        self.0 = &self.0[length..];
        (1..=16).contains(&length).then_some(value)
    }

    #[inline(always)]
    pub fn rank(&mut self) -> Option<u32> {
        self.number(10)
            .filter(|&rank| rank <= MAX_COMMUNICATOR_RANKS.into())
            .map(|rank| rank as u32)
    }

    pub fn address(&mut self) -> Option<u64> {
        if self.after("(nil)").is_some() { Some(0) } else { self.after("0x")?.number(16) }
    }

    pub fn word(&mut self) -> &'a [u8] {
        let word;
        (word, self.0) = self.0.split_at(memchr::memchr(b' ', self.0).unwrap_or(self.0.len()));
        word
    }
}

/// Splits off the longest end whose bytes all belong.
pub fn split_tail(text: &[u8], belongs: impl Fn(&u8) -> bool) -> (&[u8], &[u8]) {
    text.split_at(text.iter().rposition(|byte| !belongs(byte)).map_or(0, |last| last + 1))
}
