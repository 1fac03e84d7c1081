//! What a peer must know to connect.
//!
//! A job's secret serves everywhere. Without one, a process of the same user is trusted on this
//! host, and between hosts the user's key file serves: 64 hexadecimal digits and a newline, made
//! on first need. Any other text in it works too.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::{Credentials, Medium};
use crate::error::error;
use crate::{Result, Settings};

pub(crate) struct Secrets {
    of_job: Option<String>,
    of_user: Option<String>,
}

impl Secrets {
    pub fn new(settings: &Settings) -> Self {
        Self {
            of_job: settings.secret.clone().map(|secret| secret.0).filter(|it| !it.is_empty()),
            of_user: None,
        }
    }

    /// The key for a line.
    pub fn key(&mut self, medium: Medium, credentials: Option<Credentials>) -> Result<&[u8]> {
        match (&self.of_job, medium, &mut self.of_user) {
            (Some(secret), ..) => Ok(secret.as_bytes()),
            (None, Medium::Local, _)
                if credentials.is_some_and(|it| it.user == nix::unistd::geteuid().as_raw()) =>
            {
                Ok(&[])
            }
            (None, Medium::Local, _) => {
                Err(error!(PeerFailed, "it is another user's; give both the same PORTCULLIS_SECRET"))
            }
            (None, Medium::Network, Some(key)) => Ok(key.as_bytes()),
            (None, Medium::Network, unread) => Ok(unread.insert(user_key()?).as_bytes()),
        }
    }
}

fn user_key() -> Result<String> {
    let configured =
        std::env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let folder = configured.or_else(|| Some(std::env::home_dir()?.join(".config")));
    let path = folder
        .ok_or_else(|| error!(Setting, "set PORTCULLIS_SECRET, or HOME for a key file"))?
        .join("portcullis/key");
    read_or_create(&path).map_err(|cause| {
        error!(
            Setting,
            "cannot use the key file {}: {cause}; mend it, or set PORTCULLIS_SECRET",
            path.display()
        )
    })
}

fn read_or_create(path: &Path) -> io::Result<String> {
    if !path.exists() {
        create(path)?;
    }
    if fs::metadata(path)?.permissions().mode() & 0o077 != 0 {
        return Err(io::Error::other("other users have access to it (run chmod 600 on it)"));
    }
    let text = fs::read_to_string(path)?;
    let key = text.trim_start_matches('\u{feff}').trim();
    if key.is_empty() { Err(io::Error::other("it is empty")) } else { Ok(key.to_owned()) }
}

/// Ranks race to make the file, perhaps over NFS. Each links a finished draft into place, and one wins.
fn create(path: &Path) -> io::Result<()> {
    let mut random = [0_u8; 40];
    getrandom::fill(&mut random).map_err(|cause| io::Error::other(cause.to_string()))?;
    let digits: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
    let (key, suffix) = digits.split_at(64);
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let draft = path.with_extension(suffix);
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked =
        writeln!(file, "{key}").and_then(|()| file.sync_all()).and_then(|()| fs::hard_link(&draft, path));
    fs::remove_file(&draft)?;
    linked.or_else(|cause| if cause.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(cause) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_ranks_agree_on_one_private_key_file() {
        let folder = std::env::temp_dir().join(format!("portcullis-key-{}", std::process::id()));
        let path = folder.join("key");
        let keys = std::thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(|| read_or_create(&path).unwrap())).map(|rank| rank.join().unwrap())
        });
        assert!(keys.iter().all(|key| key.len() == 64 && *key == keys[0]));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

        fs::write(&path, format!("\u{feff}{}\r\n", keys[0])).unwrap();
        assert_eq!(read_or_create(&path).unwrap(), keys[0]);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        assert!(read_or_create(&path).unwrap_err().to_string().contains("chmod 600"));
        fs::remove_dir_all(&folder).unwrap();
    }
}
