//! Scores texts that are given as token ids, one text a line: prints the log probability of each token but the first.
//!
//! `echo 504 3575 282 4649 314 7042 | cargo run --release --example log_probabilities -- MODEL [DEVICE [PRECISION]]`

use antiphon::Engine;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().ok_or("usage: log_probabilities MODEL [DEVICE [PRECISION]]")?;
    let mut setting = || arguments.next().unwrap_or("auto".into());
    let mut model = Engine::default().device(setting().parse()?).precision(setting().parse()?).chat_model(&name)?;

    for line in std::io::stdin().lines() {
        let tokens = line?.split_whitespace().map(str::parse).collect::<Result<Vec<u32>, _>>()?;
        println!("{:?}", model.log_probabilities(&tokens, None)?);
    }
    Ok(())
}
