"""Debug information for LLVM IR: the Python line of each instruction, for profilers and sanitisers to show."""

from ..ir.llvm import Module
from ..ir.source import Site
from ..ir.types import quote


def _file(site: Site) -> str:
    return f'!DIFile(filename: {quote(site.file)}, directory: "")'


class LineTable:
    """The lines of one function, which is defined at ``site``. ``attachment`` follows the function's attributes."""

    def __init__(self, module: Module, name: str, site: Site) -> None:
        self._scope = f"!{2 + len(module.globals)}"
        self.attachment = f"!dbg {self._scope}"
        module.globals.setdefault(
            "!0",
            f"!0 = distinct !DICompileUnit(language: DW_LANG_Python, file: {_file(site)}, isOptimized: true, "
            "emissionKind: DebugDirectivesOnly)\n!llvm.dbg.cu = !{!0}\n"
            '!1 = !{i32 2, !"Debug Info Version", i32 3}\n!llvm.module.flags = !{!1}',
        )
        module.globals[self._scope] = (
            f"{self._scope} = distinct !DISubprogram(name: {quote(name)}, file: {_file(site)}, line: {site.line}, "
            "type: !DISubroutineType(types: !{}), spFlags: DISPFlagDefinition | DISPFlagOptimized, unit: !0)"
        )

    def at(self, site: Site) -> str:
        """What follows an instruction."""
        scope = f"!DILexicalBlockFile(scope: {self._scope}, file: {_file(site)}, discriminator: 0)"
        return f", !dbg !DILocation(line: {site.line}, scope: {scope})"
