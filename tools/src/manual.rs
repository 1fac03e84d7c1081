//! Manual pages and shell completions, made from a command's own help.

use std::fs;
use std::io;
use std::path::Path;

use clap_complete::Shell;

/// Parses the command line. If that is `--write-manual FOLDER`, as `tools/install` gives it, this
/// writes the command's pages and completions under that `share` folder, and exits.
pub fn parse<C: clap::Parser>() -> C {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if let [_, flag, share] = &arguments[..]
        && flag == "--write-manual"
    {
        let written = write(C::command(), Path::new(share));
        if let Err(cause) = &written {
            eprintln!("cannot write the manual in {}: {cause}", share.display());
        }
        std::process::exit(written.is_err().into());
    }
    // `mpirun`'s spelling, which would be read as `-n p`.
    if let [_, command, flag, ..] = &mut arguments[..]
        && command == "run"
        && flag == "-np"
    {
        *flag = "-n".into();
    }
    C::parse_from(arguments)
}

fn write(mut command: clap::Command, share: &Path) -> io::Result<()> {
    let (name, pages) = (command.get_name().to_owned(), share.join("man/man1"));
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(command.clone(), pages)?;
    for (shell, folder, file) in [
        (Shell::Bash, "bash-completion/completions", name.clone()),
        (Shell::Zsh, "zsh/site-functions", format!("_{name}")),
        (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        fs::create_dir_all(share.join(folder))?;
        fs::write(share.join(folder).join(file), script)?;
    }
    Ok(())
}
