//! Reads an import in chunks of UTF-8. A byte order mark can say that it was saved as UTF-16.

use encoding_rs::{Decoder, DecoderResult, UTF_8};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::error::{Error, Result};

const CHUNK_BYTES: u64 = 64 << 10;

/// No UTF-8 holds this byte, so text that could not be decoded fails its own record and no other.
const UNDECODABLE: u8 = 0xff;

pub(super) struct TextReader<R> {
    input: R,
    /// `None` after the end of the input, where using a decoder would panic.
    decoder: Option<Decoder>,
    is_at_start: bool,
}

impl<R: AsyncRead + Unpin> TextReader<R> {
    pub fn new(input: R) -> Self {
        // This decoder follows a byte order mark by itself.
        Self { input, decoder: Some(UTF_8.new_decoder()), is_at_start: true }
    }

    /// Returns the next chunk, or `None` at the end of the input.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let Some(decoder) = &mut self.decoder else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        let has_ended = (&mut self.input).take(CHUNK_BYTES).read_to_end(&mut bytes).await? == 0;
        let text = decode(decoder, &bytes, has_ended);
        self.decoder.take_if(|_| has_ended);
        // Otherwise every line of such a file would be reported as bad JSON.
        if std::mem::take(&mut self.is_at_start)
            && matches!(text[..], [1..=255, 0, ..] | [0, 1..=255, ..])
        {
            let reason = "the input has NUL bytes, as UTF-16 without a byte order mark and UTF-32 \
                          do; save it as UTF-8";
            return Err(Error::Invalid(reason.to_owned()));
        }
        Ok(Some(text))
    }
}

fn decode(decoder: &mut Decoder, mut bytes: &[u8], is_last: bool) -> Vec<u8> {
    let (mut utf8, mut buffer) = (Vec::with_capacity(bytes.len()), [0; 4096]);
    loop {
        let (result, read, written) =
            decoder.decode_to_utf8_without_replacement(bytes, &mut buffer, is_last);
        utf8.extend_from_slice(&buffer[..written]);
        bytes = &bytes[read..];
        match result {
            DecoderResult::InputEmpty => return utf8,
            DecoderResult::OutputFull => {}
            DecoderResult::Malformed(..) => utf8.push(UNDECODABLE),
        }
    }
}
