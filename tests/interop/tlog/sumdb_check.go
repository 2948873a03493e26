// Verifies a tiled log with Go's sumdb packages, and prints its size.
//
//	sumdb-check FOLDER VKEY [EARLIER_CHECKPOINT...]
package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

type folder string

func (folder) Height() int                     { return 8 }
func (folder) SaveTiles([]tlog.Tile, [][]byte) {}

// C2SP's paths lack the height, and call the data tiles "entries".
func (f folder) read(tile tlog.Tile) []byte {
	path := strings.NewReplacer("tile/8/data/", "tile/entries/", "tile/8/", "tile/").Replace(tile.Path())
	return must(os.ReadFile(filepath.Join(string(f), path)))
}

func (f folder) ReadTiles(tiles []tlog.Tile) (data [][]byte, err error) {
	for _, tile := range tiles {
		data = append(data, f.read(tile))
	}
	return data, nil
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func open(path string, key note.Verifier) tlog.Tree {
	lines := strings.Split(must(note.Open(must(os.ReadFile(path)), note.VerifierList(key))).Text, "\n")
	return tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
}

func main() {
	files, key := folder(os.Args[1]), must(note.NewVerifier(os.Args[2]))
	tree := open(filepath.Join(os.Args[1], "checkpoint"), key)
	hashes := tlog.TileHashReader(tree, files)
	var bundle []byte
	for index := int64(0); index < tree.N; index++ {
		if index%256 == 0 {
			width := tree.N - index
			if width > 256 {
				width = 256
			}
			bundle = files.read(tlog.Tile{H: 8, L: -1, N: index / 256, W: int(width)})
		}
		end := 2 + int(binary.BigEndian.Uint16(bundle))
		proof := must(tlog.ProveRecord(tree.N, index, hashes))
		check(tlog.CheckRecord(proof, tree.N, tree.Hash, index, tlog.RecordHash(bundle[2:end])))
		bundle = bundle[end:]
	}
	for _, path := range os.Args[3:] {
		old := open(path, key)
		check(tlog.CheckTree(must(tlog.ProveTree(tree.N, old.N, hashes)), tree.N, tree.Hash, old.N, old.Hash))
	}
	fmt.Println(tree.N)
}
