//! Cuts text into JSON records without parsing them: JSON Lines, pretty-printed values one after
//! another, or the items of an array. The items of a list of tasks inside an object are records too,
//! and come before that object, which keeps a null in their place.
//!
//! The splitter holds one record at a time, and stops holding one that is too long or too deep. After a record
//! that is broken off, it picks up again at the next line that starts with `{`.

use std::collections::VecDeque;

/// This is serde_json's own limit. No task that the store accepts comes near it.
const MAX_DEPTH: usize = 128;

/// The splitter gives up if it skips this much refused text without finding the next record.
const MAX_SKIPPED_BYTES: usize = 256 << 20;

/// A `\u` escape takes up to this many bytes more than its character.
const ESCAPE_EXCESS: usize = 5;

const BYTE_ORDER_MARK: [u8; 3] = [0xef, 0xbb, 0xbf];
const DOS_END_OF_FILE: u8 = 0x1a;

/// The keys of the lists that may hold tasks, in a record or in its `result`.
const LISTS: [&[u8]; 2] = [b"\"tasks\"", b"\"a2a_tasks\""];
const RESULT: &[u8] = b"\"result\"";

/// A record's text, or why it has none.
pub(super) struct RawRecord {
    pub line: u64,
    pub text: Result<Vec<u8>, String>,
    /// Whether it is an item of a list, whose object is the next record that is not one.
    pub is_listed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Scan {
    BetweenRecords,
    InRecord,
    InString,
    AfterBackslash,
    /// A record was broken, and the splitter is looking for a line that starts the next.
    Skipping,
    Stopped,
}

pub(super) struct Splitter {
    pub ready: VecDeque<RawRecord>,
    pub saw_json: bool,
    pub max_bytes: usize,
    state: Scan,
    line: u64,
    previous: u8,
    in_array: bool,
    skipped: usize,
    record: PartialRecord,
    /// The object whose list is being read, and whether that list has had an item.
    wrapper: Option<(PartialRecord, bool)>,
    /// A broken record is reported only once the splitter knows how many lines it took with it.
    gap: Option<Gap>,
}

/// The lines from a broken record up to the next record.
struct Gap {
    line: u64,
    reason: String,
    last_line: u64,
}

#[derive(Default)]
struct PartialRecord {
    line: u64,
    text: Vec<u8>,
    /// How many `\u` escapes the text has. Each may stand for a single byte of the task.
    escapes: usize,
    depth: usize,
    last_token: u8,
    /// Whether the latest object or array to open in the record itself is its `result`.
    in_result: bool,
    refusal: Option<String>,
    /// The offset and line of a `{` that starts a line. If the record proves broken, the next
    /// one began there.
    restart: Option<(usize, u64)>,
}

impl Splitter {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            ready: VecDeque::new(),
            saw_json: false,
            max_bytes,
            state: Scan::BetweenRecords,
            line: 1,
            previous: b'\n',
            in_array: false,
            skipped: 0,
            record: PartialRecord::default(),
            wrapper: None,
            gap: None,
        }
    }

    pub fn has_stopped(&self) -> bool {
        self.state == Scan::Stopped
    }

    pub fn feed(&mut self, mut bytes: &[u8]) {
        while let Some((&byte, rest)) = bytes.split_first() {
            let is_plain = |byte: &&u8| !matches!(byte, b'"' | b'\\' | b'\n' | b'\r');
            if self.state == Scan::InString && is_plain(&&byte) {
                let (plain, rest) = bytes.split_at(bytes.iter().take_while(is_plain).count());
                self.keep(plain);
                (self.previous, bytes) = (byte, rest);
            } else if self.step(byte) {
                self.line += u64::from(byte == b'\r' || (byte == b'\n' && self.previous != b'\r'));
                (self.previous, bytes) = (byte, rest);
            }
            if self.skipped > MAX_SKIPPED_BYTES {
                let refusal = self.record.refusal.take();
                self.stop(refusal.as_deref().unwrap_or("no record starts in the next 256 MiB"));
            }
        }
    }

    pub fn finish(&mut self) {
        while matches!(self.state, Scan::InRecord | Scan::InString | Scan::AfterBackslash) {
            self.break_off("the record is cut short");
        }
        self.report_gap();
        self.abandon_wrapper();
        if self.in_array && !self.has_stopped() {
            self.refuse(self.line, "the array is cut short".to_owned());
        }
    }

    /// Returns false if the byte must be looked at again, in the new state.
    fn step(&mut self, byte: u8) -> bool {
        let starts_line = byte == b'{' && matches!(self.previous, b'\n' | b'\r');
        match (self.state, byte) {
            (Scan::Stopped, _) => {}
            (Scan::Skipping, _) if starts_line => {
                self.report_gap();
                self.state = Scan::BetweenRecords;
                return false;
            }
            (Scan::Skipping, _) => {
                self.skipped += 1;
                if let Some(gap) = self.gap.as_mut().filter(|_| !byte.is_ascii_whitespace()) {
                    gap.last_line = self.line;
                }
            }
            (Scan::BetweenRecords, _) => self.between_records(byte),
            (Scan::InString | Scan::AfterBackslash, b'\n' | b'\r') => {
                self.break_off("the record is cut short in a string");
                return false;
            }
            (Scan::InString | Scan::AfterBackslash, _) => {
                if (self.state, byte) == (Scan::AfterBackslash, b'u') {
                    self.record.escapes += 1;
                }
                self.keep(&[byte]);
                self.state = match (self.state, byte) {
                    (Scan::InString, b'\\') => Scan::AfterBackslash,
                    (Scan::InString, _) => Scan::InRecord,
                    _ => Scan::InString,
                };
            }
            // An item that is neither an object nor an array ends at the first byte that is not its own.
            (Scan::InRecord, _) if self.record.depth == 0 && !is_in_scalar(byte) => {
                self.end_record();
                return false;
            }
            (Scan::InRecord, _) if starts_line && !b"[,:".contains(&self.record.last_token) => {
                self.break_off("the record is cut short");
                return false;
            }
            (Scan::InRecord, _) => {
                if starts_line && self.record.refusal.is_none() {
                    self.record.restart.get_or_insert((self.record.text.len(), self.line));
                }
                self.in_record(byte);
            }
        }
        true
    }

    fn between_records(&mut self, byte: u8) {
        let in_list = self.in_array || self.wrapper.is_some();
        match byte {
            b']' if self.wrapper.is_some() => self.resume_wrapper(),
            b'[' if !in_list => (self.in_array, self.saw_json) = (true, true),
            b']' if self.in_array => self.in_array = false,
            b'{' | b'[' => self.start_record(byte),
            b'"' | b'-' | b'0'..=b'9' | b'f' | b'n' | b't' if in_list => self.start_record(byte),
            b',' | DOS_END_OF_FILE => {}
            _ if byte.is_ascii_whitespace() || BYTE_ORDER_MARK.contains(&byte) => {}
            _ => {
                self.record = PartialRecord { line: self.line, ..PartialRecord::default() };
                self.break_off(match self.saw_json {
                    true => "expected a JSON object",
                    false => "expected a JSON object, uncompressed and in UTF-8 or UTF-16",
                });
            }
        }
    }

    fn start_record(&mut self, byte: u8) {
        self.record = PartialRecord { line: self.line, ..PartialRecord::default() };
        (self.state, self.saw_json, self.skipped) = (Scan::InRecord, true, 0);
        if let Some((_, has_items)) = &mut self.wrapper {
            *has_items = true;
        }
        self.in_record(byte);
    }

    fn end_record(&mut self) {
        let PartialRecord { line, text, refusal, .. } = std::mem::take(&mut self.record);
        let (text, is_listed) = (refusal.map_or(Ok(text), Err), self.wrapper.is_some());
        self.ready.push_back(RawRecord { line, text, is_listed });
        self.state = Scan::BetweenRecords;
    }

    fn resume_wrapper(&mut self) {
        if let Some((wrapper, has_items)) = self.wrapper.take() {
            (self.record, self.state) = (wrapper, Scan::InRecord);
            self.keep(if has_items { &b"null"[..] } else { b"" });
            self.in_record(b']');
        }
    }

    fn abandon_wrapper(&mut self) {
        if let Some((wrapper, _)) = self.wrapper.take() {
            self.refuse(wrapper.line, "the list of tasks is cut short".to_owned());
        }
    }

    fn in_record(&mut self, byte: u8) {
        // Indentation does not count toward a record's length.
        if matches!(byte, b' ' | b'\t') && self.previous.is_ascii_whitespace() {
            return;
        }
        let opens_list = self.record.opens_list(byte) && self.wrapper.is_none();
        self.keep(&[byte]);
        let record = &mut self.record;
        if !byte.is_ascii_whitespace() {
            record.last_token = byte;
        }
        match byte {
            b'"' => self.state = Scan::InString,
            b'{' | b'[' => record.depth += 1,
            b'}' | b']' => record.depth -= 1,
            _ => {}
        }
        if record.depth > MAX_DEPTH && record.refusal.is_none() {
            record.give_up(format!("the record is nested more than {MAX_DEPTH} deep"));
        } else if opens_list {
            (self.wrapper, self.state) =
                (Some((std::mem::take(record), false)), Scan::BetweenRecords);
        } else if record.depth == 0 && matches!(byte, b'}' | b']') {
            self.end_record();
        }
    }

    fn keep(&mut self, bytes: &[u8]) {
        let room = self.max_bytes + ESCAPE_EXCESS * self.record.escapes.min(self.max_bytes);
        if self.record.refusal.is_some() {
            self.skipped += bytes.len();
        } else if self.record.text.len() + bytes.len() > room {
            self.record.give_up(format!("the record is longer than {} bytes", self.max_bytes));
        } else {
            self.record.text.extend_from_slice(bytes);
        }
    }

    /// Refuses the current record, whose end cannot be found, and starts looking for the next.
    fn break_off(&mut self, reason: &str) {
        let reason = self.record.refusal.take().unwrap_or_else(|| reason.to_owned());
        // In an array there is no telling where the next item starts.
        if self.in_array {
            return self.stop(&reason);
        }
        self.abandon_wrapper();
        let PartialRecord { line, text, restart, .. } = std::mem::take(&mut self.record);
        (self.state, self.gap) = (Scan::Skipping, Some(Gap { line, reason, last_line: line }));
        if let Some((offset, line)) = restart {
            // The rest is scanned again a line at a time, so that no text is scanned more than twice.
            let (line_now, previous) = (self.line, self.previous);
            (self.line, self.previous) = (line, b'\n');
            for text in text[offset..].split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
                self.feed(text);
                self.record.restart = None;
                if !matches!(self.state, Scan::BetweenRecords | Scan::Skipping | Scan::Stopped) {
                    self.break_off("the record is cut short");
                }
            }
            (self.line, self.previous) = (line_now, previous);
        }
    }

    fn report_gap(&mut self) {
        if let Some(Gap { line, mut reason, last_line }) = self.gap.take() {
            if last_line > line {
                reason += &format!("; nothing was read from here through line {last_line}");
            }
            self.refuse(line, reason);
        }
    }

    fn stop(&mut self, reason: &str) {
        self.wrapper = None;
        self.report_gap();
        self.refuse(self.record.line, format!("{reason}; the rest of the input was not read"));
        (self.state, self.skipped) = (Scan::Stopped, 0);
    }

    fn refuse(&mut self, line: u64, reason: String) {
        self.ready.push_back(RawRecord { line, text: Err(reason), is_listed: false });
    }
}

fn is_in_scalar(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.')
}

impl PartialRecord {
    /// Whether `byte`, which comes next, starts a list that may hold tasks.
    fn opens_list(&mut self, byte: u8) -> bool {
        if !matches!(byte, b'{' | b'[') || self.depth > 2 {
            return false;
        }
        let before_colon = self.text.trim_ascii_end().strip_suffix(b":").unwrap_or_default();
        let has_key = |key: &[u8]| {
            let before_key = before_colon.trim_ascii_end().strip_suffix(key);
            before_key.is_some_and(|text| !text.ends_with(b"\\"))
        };
        let is_list = LISTS.into_iter().any(has_key);
        if self.depth == 1 {
            self.in_result = has_key(RESULT);
        }
        byte == b'['
            && if self.depth == 1 { is_list || self.in_result } else { is_list && self.in_result }
    }

    /// Drops the text, but leaves the record open so that its end can still be found.
    fn give_up(&mut self, reason: String) {
        (self.text, self.restart, self.refusal) = (Vec::new(), None, Some(reason));
    }
}
