//! A checkpoint's Jinja chat template, in the environment that transformers gives it.

use std::{borrow::Cow, io};

use minijinja::{
    Environment, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};

use crate::{Error, python_json::Style};

const NAME: &str = "chat";
/// A template is a stranger's program, so its work and its output are bounded: by these, plus an allowance for each
/// byte of its input. A unit of fuel is one instruction, or 64 bytes of a new value.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_BYTE: u64 = 16;
const BASE_OUTPUT: usize = 1 << 20;
const OUTPUT_PER_BYTE: usize = 16;
const MOST_INDENT: usize = 64;

/// Marks an error as the template's own objection to a conversation.
#[derive(Debug, thiserror::Error)]
#[error("the model's chat template refuses this conversation: {0}")]
struct Refusal(String);

pub(crate) struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(fault)?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_filter("trim", trim);
        environment.add_function("raise_exception", |message: String| -> Result<(), _> {
            Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Refusal(message)))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
        });
        // Jinja reads every kind of line ending as a newline.
        let source = without_generation_tags(&source.replace("\r\n", "\n"));
        environment.add_template_owned(NAME, source).map_err(fault)?;
        Ok(Self(environment))
    }

    /// `input_bytes` is about the size of `variables`.
    pub fn render(&self, variables: &serde_json::Value, input_bytes: usize) -> Result<String, Error> {
        let mut environment = self.0.clone();
        environment.set_fuel(Some(BASE_FUEL + FUEL_PER_BYTE * input_bytes as u64));
        let mut output = Bounded { bytes: Vec::new(), most: BASE_OUTPUT + OUTPUT_PER_BYTE * input_bytes };
        let template = environment.get_template(NAME).map_err(fault)?;
        template.render_captured_to(Serde(variables), &mut output).map_err(fault)?;
        String::from_utf8(output.bytes).map_err(|cause| Error::Template(cause.to_string()))
    }
}

struct Bounded {
    bytes: Vec<u8>,
    most: usize,
}

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.most {
            return Err(io::Error::other("it writes far more than it was given"));
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn fault(error: minijinja::Error) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    let root = causes.last().unwrap_or(&error);
    let line = root.to_string().replace('\n', " ");
    if root.is::<Refusal>() { Error::Request(line) } else { Error::Template(line) }
}

fn invalid(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// `{% generation %}` marks the model's own words for training. A true condition keeps its effect on whitespace.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |rest: &str| match rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' '])) {
        Some("generation") => rest.replacen("generation", "if true", 1),
        Some("endgeneration") => rest.replacen("endgeneration", "endif", 1),
        _ => rest.into(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// Python counts four more characters as space than Rust does.
fn trim(text: Cow<str>, characters: Option<&str>) -> String {
    let is_space = |character: char| character.is_whitespace() || ('\x1c'..='\x1f').contains(&character);
    text.trim_matches(|character| characters.map_or(is_space(character), |set| set.contains(character))).into()
}

/// Unlike Jinja's own filter, transformers' leaves HTML and the order of keys alone.
fn to_json(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MOST_INDENT));
    let [item_separator, key_separator] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(separators) => separators.try_into().map_err(|_| invalid("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let mut text = String::new();
    Style { indent, item_separator, key_separator, ensure_ascii }.write(&json, 0, &mut text);
    Ok(text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(source: &str) -> Result<String, Error> {
        let x = json!({"b": [1, 2.0, 1e-7, 1.5e16, 0.00001, null, true], "a": {"é<😀": "'\n\""}, "c": []});
        Template::new(source)?.render(&json!({"x": x, "nothing": null}), 0)
    }

    #[test]
    fn templates_behave_as_in_transformers() {
        for (source, expected) in [
            (
                "{{ x | tojson }}",
                r#"{"b": [1, 2.0, 1e-07, 1.5e+16, 1e-05, null, true], "a": {"é<😀": "'\n\""}, "c": []}"#,
            ),
            ("{{ x.a | tojson(ensure_ascii=true, separators=(',', ':')) }}", r#"{"\u00e9<\ud83d\ude00":"'\n\""}"#),
            (
                "{{ {'b': [1], 'a': []} | tojson(indent=2, sort_keys=true) }}",
                "{\n  \"a\": [],\n  \"b\": [\n    1\n  ]\n}",
            ),
            ("  {% if x %}\r\na\r\n  {% endif %}\nb\n", "a\nb"),
            ("a {%- generation %}\nb{% endgeneration -%} c", "abc"),
            ("{{ ' a,b '.strip().split(',')[-1] }} {{ true }} {{ nothing }}", "b True None"),
            ("{% for n in x.b %}{{ n }}{% break %}{% endfor %}", "1"),
            ("{{ strftime_now('%Y') | int > 2000 }}", "True"),
        ] {
            assert_eq!(render(source).unwrap(), expected, "{source}");
        }
    }

    #[test]
    fn refusals_faults_and_runaways_are_one_line_errors() {
        let refusal = render("{% macro f() %}{{ raise_exception('No\nway') }}{% endmacro %}{{ f() }}");
        assert!(matches!(refusal, Err(Error::Request(line)) if line.ends_with("conversation: No way")));
        for source in [
            "{% if %}",
            "{{ x.nothing.more }}",
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "{% set long = 'x' * 999999 %}{% for a in range(99999) %}{{ long }}{% endfor %}",
            "{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}",
            "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        ] {
            assert!(matches!(render(source), Err(Error::Template(line)) if !line.contains('\n')), "{source}");
        }
    }
}
