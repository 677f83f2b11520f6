//! The printing macros, in place of the standard ones. They spell out control characters, which any
//! file, argument or server may have put into a text, and go on quietly when the reader has left.

macro_rules! print {
    ($($text:tt)*) => { anstream::print!("{}", collsynth_model::printable(&format!($($text)*))) };
}

macro_rules! eprint {
    ($($text:tt)*) => { anstream::eprint!("{}", collsynth_model::printable(&format!($($text)*))) };
}

macro_rules! println {
    () => { print!("\n") };
    ($($text:tt)*) => { print!("{}\n", format_args!($($text)*)) };
}

macro_rules! eprintln {
    () => { eprint!("\n") };
    ($($text:tt)*) => { eprint!("{}\n", format_args!($($text)*)) };
}
