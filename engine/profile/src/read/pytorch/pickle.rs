//! Reads a pickle of plain data. Nothing is ever run: the opcodes that name or call code are refused
//! like any other unknown one.
//!
//! A pickle may nest without end and refer to an object many times. So objects lie side by side and
//! refer to each other by number, and unfolding them has limits.

use rustc_hash::FxHashMap;
use serde_json::Value;

const MOST_OBJECTS: usize = 1 << 24;
const MOST_DEPTH: usize = 16;

enum Object {
    Plain(Value),
    List(Vec<usize>),
    /// Keys and values in turn.
    Dictionary(Vec<usize>),
}

#[derive(Default)]
struct Machine<'a> {
    unread: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: FxHashMap<u64, usize>,
}

/// The data as JSON, without the values of the key `ignored`.
pub fn unpickle(bytes: &[u8], ignored: &str) -> Result<Value, String> {
    let mut machine = Machine { unread: bytes, ..Machine::default() };
    loop {
        let at = bytes.len() - machine.unread.len();
        let &[opcode] = machine.take(1).unwrap_or_default() else {
            return Err("it has no end".into());
        };
        if opcode == b'.' {
            let (root, mut budget) = (machine.stack.pop().ok_or("it is empty")?, MOST_OBJECTS);
            let value = machine.unfold(root, ignored, 0, &mut budget);
            return value.ok_or_else(|| {
                format!("it is over the limits of {MOST_OBJECTS} values and {MOST_DEPTH} levels")
            });
        }
        machine
            .step(opcode)
            .ok_or_else(|| format!("what starts at byte {at} is not plain data"))?;
        if machine.objects.len().max(machine.stack.len() + machine.marks.len()) > MOST_OBJECTS {
            return Err(format!("it is over the limit of {MOST_OBJECTS} values"));
        }
    }
}

impl<'a> Machine<'a> {
    /// The opcodes are those of Python's `pickletools`, for protocols 2 to 5.
    fn step(&mut self, opcode: u8) -> Option<()> {
        let made = match opcode {
            // PROTO, FRAME and MARK
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            // BINPUT, LONG_BINPUT and MEMOIZE
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len() as u64,
                    _ => self.unsigned(if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, *self.stack.last()?);
                return (self.memo.len() <= MOST_OBJECTS).then_some(());
            }
            // BINGET and LONG_BINGET
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key)?);
                return Some(());
            }
            // APPEND, SETITEM, APPENDS and SETITEMS
            b'a' | b's' | b'e' | b'u' => {
                let items = match opcode {
                    b'a' => self.pop(1)?,
                    b's' => self.pop(2)?,
                    _ => self.pop_to_mark()?,
                };
                let (Object::List(all) | Object::Dictionary(all)) =
                    &mut self.objects[*self.stack.last()?]
                else {
                    return None;
                };
                all.extend(items);
                return Some(());
            }
            b'}' => Object::Dictionary(Vec::new()),
            // EMPTY_LIST, EMPTY_TUPLE, TUPLE, and TUPLE1 to TUPLE3
            b']' | b')' => Object::List(Vec::new()),
            b't' => Object::List(self.pop_to_mark()?),
            0x85..=0x87 => Object::List(self.pop(usize::from(opcode - 0x84))?),
            _ => Object::Plain(self.plain(opcode)?),
        };
        self.stack.push(self.objects.len());
        self.objects.push(made);
        Some(())
    }

    fn plain(&mut self, opcode: u8) -> Option<Value> {
        Some(match opcode {
            b'N' => Value::Null,
            0x88 | 0x89 => (opcode == 0x88).into(),
            b'K' => self.unsigned(1)?.into(),
            b'M' => self.unsigned(2)?.into(),
            b'J' => (self.unsigned(4)? as i32).into(),
            // LONG1. Nothing that is read here is negative, or has over 64 bits.
            0x8a => {
                let length = self.unsigned(1)?;
                self.unsigned(length)?.into()
            }
            b'G' => f64::from_bits(self.unsigned(8)?.swap_bytes()).into(),
            // SHORT_BINUNICODE and BINUNICODE
            0x8c | b'X' => {
                let length = self.unsigned(if opcode == b'X' { 4 } else { 1 })?;
                String::from_utf8_lossy(self.take(length)?).into()
            }
            _ => return None,
        })
    }

    fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        self.unread.split_off(..length as usize)
    }

    fn unsigned(&mut self, length: u64) -> Option<u64> {
        Some(self.take(length)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn pop(&mut self, count: usize) -> Option<Vec<usize>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<usize>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }

    fn unfold(&self, at: usize, ignored: &str, depth: usize, budget: &mut usize) -> Option<Value> {
        *budget = budget.checked_sub(1).filter(|_| depth < MOST_DEPTH)?;
        match &self.objects[at] {
            Object::Plain(value) => {
                let text_bytes = value.as_str().map_or(0, str::len);
                *budget = budget.checked_sub(text_bytes / size_of::<Value>())?;
                Some(value.clone())
            }
            Object::List(items) => {
                items.iter().map(|&item| self.unfold(item, ignored, depth + 1, budget)).collect()
            }
            Object::Dictionary(items) => {
                let mut fields = serde_json::Map::new();
                for pair in items.chunks_exact(2) {
                    let key = self.unfold(pair[0], ignored, depth + 1, budget)?;
                    if let Some(key) = key.as_str().filter(|&key| key != ignored) {
                        fields
                            .insert(key.into(), self.unfold(pair[1], ignored, depth + 1, budget)?);
                    }
                }
                Some(fields.into())
            }
        }
    }
}
