//! Prints the cached path of each file, downloading it if need be:
//! `cargo run -p antiphon-hub --example fetch -- openai/whisper-tiny config.json model.safetensors`

use std::process::ExitCode;

use antiphon_hub::{Error, Hub};

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let Some((id, files)) = args.split_first() else {
        eprintln!("usage: fetch OWNER/NAME[@REVISION] FILE...");
        return ExitCode::from(2);
    };
    fetch(id, files).inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn fetch(id: &str, files: &[String]) -> Result<(), Error> {
    let repo = Hub::from_env().repo(id)?;
    for file in files {
        match repo.get(file, &mut |p| eprint!("{}: {} of {} bytes\r", p.file, p.done, p.total))? {
            Some(path) => println!("{}", path.display()),
            None => println!("{id} has no {file}"),
        }
    }
    Ok(())
}
