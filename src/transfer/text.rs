//! Bytes as editors and shells save them, turned into UTF-8.

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::error::{Error, Result};

const CHUNK_BYTES: u64 = 64 << 10;

/// No UTF-8 holds this byte, so text that could not be decoded fails its own record and no other.
const UNDECODABLE: u8 = 0xff;

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
}

pub(super) struct Text<R> {
    input: R,
    encoding: Option<Encoding>,
    /// The start of a character whose end is in the next chunk.
    carried: Vec<u8>,
}

impl<R: AsyncRead + Unpin> Text<R> {
    pub fn new(input: R) -> Self {
        Self { input, encoding: None, carried: Vec::new() }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let mut bytes = std::mem::take(&mut self.carried);
        let read = (&mut self.input).take(CHUNK_BYTES).read_to_end(&mut bytes).await?;
        if read == 0 {
            return Ok((!bytes.is_empty()).then(|| vec![UNDECODABLE]));
        }
        let encoding = self.encoding.map_or_else(|| detect(&bytes), Ok)?;
        self.encoding = Some(encoding);
        let Encoding::Utf16(unit) = encoding else {
            return Ok(Some(bytes));
        };
        let mut units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        units.pop_if(|last| (0xd800..0xdc00).contains(last));
        self.carried = bytes.split_off(units.len() * 2);
        let mut utf8 = Vec::with_capacity(units.len());
        for decoded in char::decode_utf16(units) {
            match decoded {
                Ok(c) => utf8.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
                Err(_) => utf8.push(UNDECODABLE),
            }
        }
        Ok(Some(utf8))
    }
}

/// JSON starts with an ASCII character, so the zeros beside it show UTF-16 even without a mark.
fn detect(start: &[u8]) -> Result<Encoding> {
    let problem = match start {
        [0xff, 0xfe, 0, 0, ..]
        | [0, 0, 0xfe, 0xff, ..]
        | [1..=255, 0, 0, 0, ..]
        | [0, 0, 0, 1..=255, ..] => "UTF-32; save it as UTF-8",
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => return Ok(Encoding::Utf16(u16::from_le_bytes)),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => return Ok(Encoding::Utf16(u16::from_be_bytes)),
        [0, 0, ..] => "binary data, not JSON",
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [b'P', b'K', 3, 4, ..] => {
            "compressed; unpack it first"
        }
        _ if start.starts_with(b"SQLite format 3") => {
            "a SQLite database; give its URL, sqlite:PATH"
        }
        _ => return Ok(Encoding::Utf8),
    };
    Err(Error::Invalid(format!("the input is {problem}")))
}
