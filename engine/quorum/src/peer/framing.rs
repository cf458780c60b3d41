//! The framing of postcard messages between nodes.
//!
//! A message is a series of length-prefixed frames, and ends with the first frame that is shorter
//! than `FRAME_BYTES_MAX`. Memory is allocated one frame at a time, as the bytes arrive.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const FRAME_BYTES_MAX: usize = 16 << 20;

/// The message size limit after the handshake: unlimited, since a metadata snapshot can have any size. A peer that
/// completes the handshake is trusted as a node. Without a secret or certificates, any process that can reach the
/// loopback port can complete the handshake.
pub(crate) const MESSAGE_BYTES_MAX: usize = usize::MAX;

pub(crate) async fn send_message(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let message_bytes = postcard::to_vec(message).map_err(io::Error::other)?;
    for frame_start in (0..=message_bytes.len()).step_by(FRAME_BYTES_MAX) {
        let frame =
            &message_bytes[frame_start..message_bytes.len().min(frame_start + FRAME_BYTES_MAX)];
        stream.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat()).await?;
    }
    stream.flush().await
}

/// Reads one message of up to `bytes_max` bytes and nothing after it, so that `stream` can be
/// passed to a reactor.
pub(crate) async fn receive_message<M: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    bytes_max: usize,
) -> io::Result<M> {
    let build_protocol_error = |reason: String| {
        let message =
            format!("the peer does not use this release's protocol between nodes: {reason}");
        io::Error::new(io::ErrorKind::InvalidData, message)
    };
    let mut message_bytes = Vec::new();
    loop {
        let frame_length = stream.read_u32().await? as usize;
        let frame_start = message_bytes.len();
        let frame_length_max = FRAME_BYTES_MAX.min(bytes_max - frame_start);
        if frame_length > frame_length_max {
            return Err(build_protocol_error(format!(
                "frame length {frame_length} exceeds {frame_length_max} bytes"
            )));
        }
        message_bytes.resize(frame_start + frame_length, 0);
        stream.read_exact(&mut message_bytes[frame_start..]).await?;
        if frame_length < FRAME_BYTES_MAX {
            return postcard::from_bytes(&message_bytes)
                .map_err(|error| build_protocol_error(error.to_string()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn message_over_256_mib_is_transferred_intact() {
        // With its 4-byte varint length, the first message ends exactly at a multiple of 16 MiB.
        for length in [(16 << 20) - 4, (256 << 20) + 1] {
            let (mut sender, mut receiver) = tokio::io::duplex(1 << 20);
            let send_messages = async move {
                send_message(&mut sender, &"x".repeat(length)).await?;
                send_message(&mut sender, &"next").await
            };
            let receive_messages = async move {
                let first_message: String =
                    receive_message(&mut receiver, MESSAGE_BYTES_MAX).await?;
                let second_message: String =
                    receive_message(&mut receiver, MESSAGE_BYTES_MAX).await?;
                Ok((first_message.len(), second_message))
            };
            let ((), received_messages) =
                tokio::try_join!(send_messages, receive_messages).unwrap();
            assert_eq!(received_messages, (length, "next".into()));
        }
    }
}
