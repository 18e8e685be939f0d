// Gives npm's solc the two parts of the native compiler's command line that py-solc-x and Forge use.
// Usage: node solc.js PATH_OF_SOLC_MODULE ARGUMENTS...
const fs = require("fs");

const [, , location, ...options] = process.argv;
const solc = require(location);

if (options.includes("--version")) {
    console.log(`solc, the solidity compiler commandline interface\nVersion: ${solc.version()}`);
} else if (options.includes("--standard-json")) {
    process.stdout.write(solc.compile(fs.readFileSync(0, "utf8")));
} else {
    console.error("only --version and --standard-json are supported");
    process.exitCode = 2;
}
