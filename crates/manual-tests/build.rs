//! Converts the `rust` code blocks of `README.md` and `docs/**/*.md` to one Rust module per page.
//!
//! There are two kinds of block:
//!
//! - A block that defines `fn main` is a complete program, and a page can have one. Blocks tagged
//!   `rust program` are further parts of it. They are compiled unchanged, and their tests run.
//! - Every other `rust` block is a fragment. It is compiled as the body of an async function that
//!   can use the names in `tests/manual/prelude.rs`. Fragments do not run.
//!
//! Each line of code keeps its line number, so a compiler error in `docs_once.rs` at line 20 refers
//! to line 20 of `docs/once.md`.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};
use walkdir::WalkDir;

/// Replaces a fragment's opening fence. It must be a single line, to preserve line numbers.
const FRAGMENT_START: &str = "#[allow(unused_imports, unused_variables)] const _: () = { \
    use crate::prelude::*; \
    async fn run_fragment(Variables { lina, pool, order }: Variables) -> FragmentResult {";
/// Replaces a fragment's closing fence.
const FRAGMENT_END: &str = "Ok(()) } };";

enum BlockKind {
    Program,
    Fragment,
}

struct CodeBlock {
    kind: BlockKind,
    /// The zero-based line number of the opening fence.
    fence_line_index: usize,
    code: String,
}

fn main() -> Result<(), Box<dyn Error>> {
    let repository = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..");
    let output_directory = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-changed=../../README.md");
    println!("cargo::rerun-if-changed=../../docs");

    let mut module_declarations = String::new();
    for page in list_pages(&repository)? {
        let blocks = parse_rust_blocks(&fs::read_to_string(&page)?);
        if blocks.is_empty() {
            continue;
        }

        let module_name = get_module_name(page.strip_prefix(&repository)?);
        let module_path = output_directory.join(format!("{module_name}.rs"));
        fs::write(&module_path, render_module(&blocks))?;
        writeln!(module_declarations, "#[path = {module_path:?}] mod {module_name};")?;
    }

    if module_declarations.is_empty() {
        return Err("found no `rust` code block in README.md or docs/".into());
    }
    fs::write(output_directory.join("pages.rs"), module_declarations)?;
    Ok(())
}

fn list_pages(repository: &Path) -> walkdir::Result<Vec<PathBuf>> {
    let mut pages = vec![repository.join("README.md")];
    for entry in WalkDir::new(repository.join("docs")).sort_by_file_name() {
        let path = entry?.into_path();
        if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    Ok(pages)
}

/// Converts `docs/from-jms.md` to `docs_from_jms`, for example.
fn get_module_name(relative_path: &Path) -> String {
    let name = relative_path.with_extension("").to_string_lossy().to_lowercase();
    name.replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}

fn parse_rust_blocks(markdown: &str) -> Vec<CodeBlock> {
    let mut blocks = Vec::new();
    let mut events = Parser::new(markdown).into_offset_iter();
    while let Some((event, range)) = events.next() {
        let Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) = event else { continue };
        let tags: Vec<&str> = info.split([' ', ',']).collect();
        if tags.first() != Some(&"rust") {
            continue;
        }

        let mut code = String::new();
        while let Some((Event::Text(text), _)) = events.next() {
            code.push_str(&text);
        }

        let is_program = tags.contains(&"program") || code.contains("fn main(");
        let kind = if is_program { BlockKind::Program } else { BlockKind::Fragment };
        let fence_line_index = markdown[..range.start].matches('\n').count();
        blocks.push(CodeBlock { kind, fence_line_index, code });
    }
    blocks
}

/// Returns Rust source in which each block is on the same lines as in its page.
fn render_module(blocks: &[CodeBlock]) -> String {
    let mut lines = Vec::new();
    for block in blocks {
        let (start, end) = match block.kind {
            BlockKind::Program => ("", ""),
            BlockKind::Fragment => (FRAGMENT_START, FRAGMENT_END),
        };
        lines.resize(block.fence_line_index, "");
        lines.push(start);
        lines.extend(block.code.lines());
        lines.push(end);
    }
    lines.join("\n")
}
