fn main() -> std::process::ExitCode {
    specflow::cli::main(std::env::args_os()).into()
}
