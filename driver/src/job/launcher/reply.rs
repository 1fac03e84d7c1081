//! The two wire formats of PMI. Nothing here trusts its input, or does any input or output.
//!
//! ```text
//! PMI-1   cmd=get_result rc=0 value=x2a\n
//! PMI-2   48    cmd=kvs-get-response;rc=0;found=TRUE;value=x2a;     (six characters of length first)
//! ```

/// Far above any reply to our requests.
const LONGEST_REPLY: usize = 4096;
const LENGTH_WIDTH: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Version {
    One,
    Two,
}

/// The input can never become a reply.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Malformed;

/// A launcher's answer: `cmd`, and further fields.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Reply(Vec<(String, String)>);

impl Version {
    /// A request on the wire. No field of ours holds a separator, so nothing needs escaping.
    pub(super) fn encode(self, command: &str, fields: &[(&str, &str)]) -> Vec<u8> {
        let fields = [("cmd", command)].into_iter().chain(fields.iter().copied());
        let fields: Vec<_> = fields.map(|(name, value)| format!("{name}={value}")).collect();
        match self {
            Self::One => fields.join(" ") + "\n",
            Self::Two => {
                let body = fields.join(";") + ";";
                format!("{:<LENGTH_WIDTH$}{body}", body.len())
            }
        }
        .into_bytes()
    }

    /// Reads `input` as one reply, or returns `None` if it is only the start of one. A launcher speaks
    /// only when asked, so nothing may follow the reply.
    pub(super) fn decode(self, input: &[u8]) -> Result<Option<Reply>, Malformed> {
        if input.len() > LONGEST_REPLY {
            return Err(Malformed);
        }
        let fields = match self {
            Self::One => match input.iter().position(|&byte| byte == b'\n') {
                None => return Ok(None),
                Some(end) if end + 1 == input.len() => spaced_fields(text(&input[..end])?),
                Some(_) => return Err(Malformed),
            },
            Self::Two => {
                let Some((length, body)) = input.split_at_checked(LENGTH_WIDTH) else { return Ok(None) };
                match text(length)?.trim().parse::<usize>() {
                    Ok(length) if length == body.len() => terminated_fields(text(body)?)?,
                    Ok(length) if (body.len()..LONGEST_REPLY).contains(&length) => return Ok(None),
                    _ => return Err(Malformed),
                }
            }
        };
        let reply = Reply(fields);
        reply.field("cmd").ok_or(Malformed)?;
        Ok(Some(reply))
    }
}

impl Reply {
    pub(super) fn field(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(field, _)| field == name).map(|(_, value)| value.as_str())
    }

    /// Why the request failed, if it did. Servers leave out a return code of 0 as they please.
    pub(super) fn refusal(&self) -> Option<String> {
        let code = self.field("rc").filter(|&code| code != "0")?;
        let message = self.field("msg").or(self.field("errmsg")).unwrap_or("no reason given");
        Some(format!("{} (code {})", message.escape_debug(), code.escape_debug()))
    }
}

fn text(bytes: &[u8]) -> Result<&str, Malformed> {
    str::from_utf8(bytes).map_err(|_| Malformed)
}

/// A word with no `=` goes on with the field before it: Slurm's messages are sentences.
fn spaced_fields(line: &str) -> Vec<(String, String)> {
    let mut fields: Vec<(String, String)> = Vec::new();
    for word in line.split_ascii_whitespace() {
        if let Some((name, value)) = word.split_once('=') {
            fields.push((name.into(), value.into()));
        } else if let Some((_, value)) = fields.last_mut() {
            value.extend([" ", word]);
        }
    }
    fields
}

/// Each field ends in a semicolon; within a value, one is doubled.
fn terminated_fields(mut body: &str) -> Result<Vec<(String, String)>, Malformed> {
    let mut fields = Vec::new();
    while !body.is_empty() {
        let (name, mut rest) = body.split_once('=').ok_or(Malformed)?;
        let mut value = String::new();
        body = loop {
            let (piece, after) = rest.split_once(';').ok_or(Malformed)?;
            value.push_str(piece);
            let Some(more) = after.strip_prefix(';') else { break after };
            value.push(';');
            rest = more;
        };
        fields.push((name.into(), value));
    }
    Ok(fields)
}

/// Bytes as a value that every server carries. The `x` keeps it from being empty, which some do not.
pub(super) fn encode_value(bytes: &[u8]) -> String {
    bytes.iter().fold("x".into(), |text, byte| text + &format!("{byte:02x}"))
}

pub(super) fn decode_value(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let byte = |pair: &[u8]| Some((digit(&pair[0])? << 4 | digit(pair.get(1)?)?) as u8);
    text.strip_prefix('x')?.as_bytes().chunks(2).map(byte).collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn version() -> impl Strategy<Value = Version> {
        prop_oneof![Just(Version::One), Just(Version::Two)]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_reply_is_read_exactly_when_it_is_whole(version in version(), value in vec(any::<u8>(), 0..80)) {
            let wire = version.encode("result", &[("rc", "0"), ("value", &encode_value(&value))]);
            for length in 0..wire.len() {
                prop_assert_eq!(version.decode(&wire[..length]), Ok(None));
            }
            let reply = version.decode(&wire).unwrap().unwrap();
            prop_assert_eq!(decode_value(reply.field("value").unwrap()), Some(value));
            prop_assert_eq!(version.decode(&[&wire[..], b"c"].concat()), Err(Malformed));
        }

        #[test]
        fn a_damaged_reply_is_refused_or_still_has_a_command(
            version in version(),
            damage in vec((any::<prop::sample::Index>(), prop::sample::select(&b";= \n\0\xff-+9x"[..])), 1..5),
        ) {
            let mut wire = version.encode("result", &[("rc", "0"), ("value", "x00ff")]);
            damage.iter().for_each(|(place, byte)| *place.get_mut(&mut wire) = *byte);
            if let Ok(Some(reply)) = version.decode(&wire) {
                prop_assert!(reply.field("cmd").is_some());
                prop_assert!(reply.field("value").and_then(decode_value).is_none_or(|value| value.len() <= 2));
            }
        }

        #[test]
        fn endless_input_is_refused(version in version(), byte: u8) {
            prop_assert_eq!(version.decode(&[byte; LONGEST_REPLY + 1]), Err(Malformed));
        }
    }

    #[test]
    fn a_message_keeps_its_spaces_and_semicolons() {
        let one = Version::One.decode(b"cmd=barrier_out rc=-1 msg=fence has failed\n").unwrap().unwrap();
        assert_eq!(one.refusal().unwrap(), "fence has failed (code -1)");
        let two = Version::Two.decode(b"    24cmd=a;errmsg=b;;c;;;rc=2").err();
        assert_eq!(two, Some(Malformed));
        let two = Version::Two.decode(b"    25cmd=a;errmsg=b;;c;;;rc=2;").unwrap().unwrap();
        assert_eq!(two.refusal().unwrap(), "b;c; (code 2)");
    }
}
