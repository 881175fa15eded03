//! `genz`: a Gen-Z fabric emulator for collective operations.

fn main() -> std::process::ExitCode {
    let program = std::env::current_exe().map_or_else(|_| "genz".into(), Into::into);
    genz_cli::main(&genz_cli::Invocation { program: vec![program], arguments: std::env::args_os().skip(1).collect() })
        .into()
}
