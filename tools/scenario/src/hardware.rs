//! Presets: scenario files that describe real machines.

/// Each preset's name, and its file.
pub const PRESETS: [(&str, &str); 3] = [
    ("h100-nvswitch", include_str!("../hardware/h100-nvswitch.toml")),
    ("h100-rail", include_str!("../hardware/h100-rail.toml")),
    ("sharp-100g", include_str!("../hardware/sharp-100g.toml")),
];

/// The file of the preset with this name.
pub fn file(name: &str) -> Option<&'static str> {
    PRESETS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, file)| file)
}

/// What a preset's file says of the fabric and its costs, as keys and values.
pub fn settings(file: &str) -> impl Iterator<Item = (&'static str, String)> {
    let table: toml::Table = file.parse().expect("a preset is a scenario file");
    crate::settings::of_scenario()
        .filter_map(move |setting| Some((setting.key, table.get(setting.key)?.as_str()?.to_owned())))
}
