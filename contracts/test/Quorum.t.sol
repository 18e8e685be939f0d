// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Federation as F} from "../Federation.sol";
import {Harness} from "./Harness.sol";

contract QuorumTest is Harness {
    uint256 private constant CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141;

    bytes32 private digest;

    function setUp() external {
        _begin(5);
        _submitAll(1);
        digest = fed.digest(_result(1));
    }

    function testEveryMajorityFinalizesAndNoMinorityDoes(uint8 chosen) external {
        uint256[3] memory keys = [KEY_LOW, KEY_MIDDLE, KEY_HIGH];
        uint256 count = (chosen & 1) + ((chosen >> 1) & 1) + ((chosen >> 2) & 1);
        bytes[] memory signatures = new bytes[](count);
        uint256 next = 0;
        for (uint256 i; i < keys.length; ++i) {
            if ((chosen >> i) & 1 == 1) signatures[next++] = _sign(keys[i], digest);
        }
        if (count < 2) {
            _refused(F.NoQuorum.selector, abi.encode(count, 2));
        } else {
            VM.expectEmit();
            uint256[] memory none;
            emit F.Finalized(1, _result(1), none, none, signatures);
        }
        fed.finalize(_result(1), signatures);
        VM.assertEq(fed.model(), _cid(count < 2 ? 0 : 1), "model");
    }

    function testOnlyAClosedRoundIsFinalizedAndOnlyOnce() external {
        bytes[] memory signatures = _quorum(_result(1));
        fed.finalize(_result(1), signatures);
        _refused(F.WrongRound.selector, abi.encode(1, 2));
        fed.finalize(_result(1), signatures);
        signatures = _quorum(_result(2));
        _refused(F.WrongPhase.selector, abi.encode(F.Phase.Open));
        fed.finalize(_result(2), signatures);
    }

    function testTheLastRoundIsFinalizedOnlyOnce() external {
        _begin(1);
        _submitAll(1);
        bytes[] memory signatures = _quorum(_result(1));
        fed.finalize(_result(1), signatures);
        _refused(F.WrongPhase.selector, abi.encode(F.Phase.Ended));
        fed.finalize(_result(1), signatures);
    }

    function testASignerCountsOnceInEitherFormOfItsSignature() external {
        (uint8 v, bytes32 r, bytes32 s) = VM.sign(KEY_LOW, digest);
        bytes memory plain = abi.encodePacked(r, s, v);
        bytes memory malleated = abi.encodePacked(r, CURVE_ORDER - uint256(s), 55 - v);
        _rejects(_pair(plain, plain), F.OutOfOrder.selector, abi.encode(VM.addr(KEY_LOW)));
        _rejects(_pair(plain, malleated), F.OutOfOrder.selector, abi.encode(VM.addr(KEY_LOW)));
        _rejects(_pair(_sign(KEY_HIGH, digest), plain), F.OutOfOrder.selector, abi.encode(VM.addr(KEY_LOW)));
    }

    function testAnOutsiderDoesNotCount(uint128 key) external {
        VM.assume(key > 3);
        _rejects(_pair(_sign(KEY_LOW, digest), _sign(key, digest)), F.NotAggregator.selector, abi.encode(VM.addr(key)));
    }

    function testMalformedSignaturesAreRefused() external {
        _rejects(_pair(new bytes(65), _sign(KEY_LOW, digest)), F.NotAggregator.selector, abi.encode(0));
        _rejects(_pair(_sign(KEY_LOW, digest), new bytes(64)), F.BadLength.selector, abi.encode(64));
    }

    function testSignaturesFromAnotherRoundAreRefused() external {
        F.Result memory result = _result(1);
        bytes[] memory signatures = _quorum(result);
        fed.finalize(result, signatures);
        _submitAll(2);
        result.round = 2;
        _rejectsForeign(result, signatures);
    }

    function testSignaturesFromAnotherContractAreRefused() external {
        bytes[] memory signatures = _quorum(_result(1));
        _begin(5);
        _submitAll(1);
        _rejectsForeign(_result(1), signatures);
    }

    function testSignaturesFromAnotherChainAreRefused(uint32 chain) external {
        VM.assume(chain != block.chainid);
        bytes[] memory signatures = _quorum(_result(1));
        VM.chainId(chain);
        _rejectsForeign(_result(1), signatures);
    }

    function testEveryPartOfAResultIsSigned() external {
        for (uint256 part; part < 7; ++part) {
            F.Result memory result = _scored(1, 1, 2);
            result.penalties = _penalised(1, C, false).penalties;
            bytes[] memory signatures = _quorum(result);
            if (part == 0) result.model = _cid(9);
            else if (part == 1) result.report = _cid(9);
            else if (part == 2) result.scores[1].peer = C;
            else if (part == 3) result.scores[1].amount = -2;
            else if (part == 4) result.penalties[0].peer = A;
            else if (part == 5) result.penalties[0].slash = true;
            else delete result.penalties;
            _rejectsForeign(result, signatures);
        }
    }

    function _rejects(bytes[] memory signatures, bytes4 selector, bytes memory values) private {
        _refused(selector, values);
        fed.finalize(_result(1), signatures);
    }

    /// @dev A signature of something else recovers to an arbitrary address.
    function _rejectsForeign(F.Result memory result, bytes[] memory signatures) private {
        VM.expectPartialRevert(F.NotAggregator.selector);
        fed.finalize(result, signatures);
    }
}
